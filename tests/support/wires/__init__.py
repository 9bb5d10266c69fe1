"""Raw clients, one module per transport, built on outside libraries and on none of agentserve's code.

Each module has a `Wire` class. Adding a module runs the whole behaviour suite over it.
"""

import importlib
import pkgutil

NAMES = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]


def wire_class(name):
    return importlib.import_module(f"{__name__}.{name}").Wire
