"""uvicorn's `__init__` imports its command line and its reloader, which a listener has no use for."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any


def import_uvicorn_lazily() -> None:
    """Let its modules be imported, and run its `__init__` only if a name in that is asked for.

    `importlib.util.LazyLoader` would run it for the first of those imports.
    """
    if "uvicorn" in sys.modules:
        return
    spec: Any = importlib.util.find_spec("uvicorn")
    package: Any = importlib.util.module_from_spec(spec)

    def first_use(name: str) -> Any:
        del package.__getattr__
        spec.loader.exec_module(package)
        return getattr(package, name)

    package.__getattr__ = first_use
    sys.modules["uvicorn"] = package
    package.Config = importlib.import_module("uvicorn.config").Config  # its own modules look for it there
