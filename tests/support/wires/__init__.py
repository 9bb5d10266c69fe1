"""Raw clients, one module per transport, built on outside libraries and on none of agentserve's code.

Each module has a `Wire` class, or several in a `WIRES` mapping by name. Adding a module runs the whole
behaviour suite over it.
"""

import importlib
import pkgutil

_CLASSES = {}
for _found in pkgutil.iter_modules(__path__):
    if _found.name != "base":
        _module = importlib.import_module(f"{__name__}.{_found.name}")
        _CLASSES |= getattr(_module, "WIRES", None) or {_found.name: _module.Wire}

NAMES = list(_CLASSES)


def wire_class(name):
    return _CLASSES[name]
