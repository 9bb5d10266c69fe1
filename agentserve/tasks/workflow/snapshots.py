"""Steps' values as JSON that keeps their types.

Unlike pickle, reading one builds only models, dataclasses, enumerations and Pydantic's value types.
"""

from __future__ import annotations

import base64
import dataclasses
import importlib
import json
import sys
from collections import Counter, OrderedDict, deque
from enum import Enum
from functools import lru_cache
from types import NoneType
from typing import Any

from pydantic import BaseModel, PydanticUserError, SecretBytes, SecretStr, TypeAdapter

_PLAIN = (NoneType, bool, int, float, str)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": lambda pairs: Counter(dict(pairs))}


def freeze(value: Any) -> bytes:
    """Raises TypeError for a value that could not be read back."""
    try:
        return json.dumps(_freeze(value), separators=(",", ":")).encode()
    except (PydanticUserError, ValueError, RecursionError) as error:
        raise TypeError(str(error).partition(". ")[0]) from None


def thaw(text: bytes) -> Any:
    """Raises LookupError, TypeError or ValueError if a type is gone or no longer fits."""
    return _thaw(json.loads(text))


def _freeze(value: Any) -> Any:
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if kind in _SEQUENCES.values():
        return [kind.__name__, [_freeze(item) for item in value]]
    if isinstance(value, dict):
        return ["dict", [[_freeze(key), _freeze(item)] for key, item in value.items()], kind.__name__]
    if isinstance(value, bytes | bytearray):
        return ["bytes", base64.b64encode(value).decode()]
    name = [_home_of(kind), kind.__qualname__]
    if (fields := fields_of(value)) is not None:
        given = sorted(value.model_fields_set) if isinstance(value, BaseModel) else []
        return ["fields", {field: _freeze(item) for field, item in fields.items()}, name, given]
    if isinstance(value, Enum):
        return ["value", _freeze(value.value), name]
    if isinstance(value, SecretStr | SecretBytes):
        return ["value", _freeze(value.get_secret_value()), name]
    return ["value", _freeze(_adapter(kind).dump_python(value, mode="json", warnings="error")), name]


def _thaw(frozen: Any) -> Any:
    if not isinstance(frozen, list):
        return frozen
    tag, content, *rest = frozen
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](map(_thaw, content))
    if tag == "dict":
        return _MAPPINGS.get(rest[0], dict)([(_thaw(key), _thaw(item)) for key, item in content])
    if tag == "bytes":
        return base64.b64decode(content)
    kind = _find_class(*rest[0])
    if tag == "value":
        return _adapter(kind).validate_python(_thaw(content))
    return _build(kind, {field: _thaw(item) for field, item in content.items()}, set(rest[1]))


def _build(kind: Any, fields: dict[str, Any], given: set[str]) -> Any:
    """Validators and `__post_init__` have had their turn, and a second one might change the value."""
    if issubclass(kind, BaseModel):
        built = kind.model_construct(_fields_set=given, **fields)
        names = list(kind.model_fields)
    elif issubclass(kind, tuple):
        return kind(**fields)
    else:
        names = [field.name for field in dataclasses.fields(kind)]
        built = object.__new__(kind)
        for field in dataclasses.fields(kind):
            if field.name in fields:
                object.__setattr__(built, field.name, fields[field.name])
            elif field.default_factory is not dataclasses.MISSING:
                object.__setattr__(built, field.name, field.default_factory())
    if missing := [name for name in names if not hasattr(built, name)]:
        raise TypeError(f"{kind.__name__} now needs the field {missing[0]!r}")
    return built


def fields_of(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(BaseModel.__iter__(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


def _home_of(kind: type) -> str:
    """Our package or a standard one, if it exports the class: the module inside it changes between versions."""
    package = kind.__module__.partition(".")[0]
    lasting = package == "agentserve" or package in sys.stdlib_module_names
    exported = lasting and getattr(sys.modules.get(package), kind.__qualname__, None) is kind
    return package if exported else kind.__module__


def _find_class(module: str, name: str) -> Any:
    try:
        found: Any = importlib.import_module(module)
    except ImportError:
        found = None
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type):
        return found
    # One that was defined in a function, or made from a generic model, has no path.
    unvisited: list[type] = [object]
    while unvisited:
        kind = unvisited.pop()
        if kind.__qualname__ == name and kind.__module__ == module:
            return kind
        unvisited += type.__subclasses__(kind)
    raise LookupError(f"the type {name} no longer exists in {module}")


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
