"""How records name classes and find them again, and how instances are made without running their code."""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, reduce
from types import BuiltinFunctionType, MemberDescriptorType, NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

# Our classes that users are handed but do not import: the path that records have for each, and where it is now.
_MOVED = {
    ("agentserve.client.formats", "Translated"): ("agentserve.client.resolving.documents", "Translated"),
    ("agentserve.client.resolution", "Step"): ("agentserve.client.errors", "ResolveStep"),
    ("agentserve.core.extras", "MissingExtra"): ("agentserve.core.problems", "MissingExtra"),
}
_RECORDED_AS = {now: recorded for recorded, now in _MOVED.items()}


def slots_of(kind: type, base: type) -> dict[str, Any]:
    """The descriptors of what a class stores outside `__dict__`, beyond what `base` does."""
    return {
        name: member
        for each in reversed(kind.__mro__)
        if each not in base.__mro__
        for name, member in vars(each).items()
        if isinstance(member, MemberDescriptorType) and name not in ("__dict__", "__weakref__")
    }


def attributes_of(value: Any, slots: dict[str, Any], without: Iterable[str] = ()) -> dict[str, Any]:
    """What an instance stores in `__dict__` and in these slots."""
    attributes = dict(getattr(value, "__dict__", ())) if type(value).__dictoffset__ else {}
    for name, slot in slots.items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    for name in ("__orig_class__", *without):  # `typing` leaves the first on instances of generic classes
        attributes.pop(name, None)
    return attributes


def set_attributes(value: Any, slots: dict[str, Any], attributes: dict[str, Any]) -> None:
    """The reverse of `attributes_of`, which passes by `__setattr__` and properties."""
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            vars(value)[name] = item


def new(kind: type, *args: Any) -> Any:
    """An instance, made without any `__new__` or `__init__` that is written in Python."""
    for base in native_bases(kind):
        with suppress(TypeError):  # of several bases, Python lets only one make the instance
            return base.__new__(kind, *args)
    raise TypeError(f"{kind.__name__} cannot be rebuilt")


@lru_cache(maxsize=1024)
def native_bases(kind: Any) -> list[Any]:
    """The bases that are written in C, nearest first."""
    return [each for each in kind.__mro__ if isinstance(vars(each).get("__new__"), BuiltinFunctionType)]


def path_of(kind: type) -> list[Any]:
    """A class's module and name. A generic model's parts follow, since a new process may not have made it."""
    now = (_home_of(kind), kind.__qualname__)
    path = list(_RECORDED_AS.get(now, now))
    generic = getattr(kind, "__pydantic_generic_metadata__", None)
    if generic and generic["origin"] and all(isinstance(each, type) for each in generic["args"]):
        return [*path, *map(path_of, (generic["origin"], *generic["args"]))]
    return path


def type_arguments(kind: type) -> list[Any] | None:
    """The origin and the arguments of a generic model whose path lacks them, as `make_type` reads them."""
    generic = getattr(kind, "__pydantic_generic_metadata__", None)
    if not generic or not generic["origin"]:
        return None
    if all(isinstance(each, type) and not type_arguments(each) for each in generic["args"]):
        return None
    return _describe_type(kind)


def _describe_type(hint: Any) -> list[Any]:
    generic = getattr(hint, "__pydantic_generic_metadata__", {})
    origin, arguments = generic.get("origin") or get_origin(hint), generic.get("args") or get_args(hint)
    if isinstance(hint, TypeVar):
        return ["variable", hint.__module__, hint.__name__]
    if origin in (Union, UnionType):
        return ["union" if origin is Union else "or", *map(_describe_type, arguments)]
    if isinstance(origin, type):
        return ["generic", *map(_describe_type, (origin, *arguments))]
    if hint is None or hint is NoneType:
        return ["none"]
    return ["class", *path_of(hint)[:2]] if isinstance(hint, type) else ["unknown"]


def make_type(described: list[Any]) -> Any:
    """Raises an exception of no particular class if a part is gone or has no description."""
    tag, *parts = described
    if tag == "none":
        return None
    if tag == "class":
        return find_class(*parts)
    if tag == "variable":
        if not isinstance(found := imported(*parts), TypeVar):
            raise LookupError(f"there is no type variable {parts}")
        return found
    first, *rest = map(make_type, parts)
    if tag == "or":
        return reduce(operator.or_, rest, first)
    return Union[(first, *rest)] if tag == "union" else first[tuple(rest)]


def is_importable(kind: type) -> bool:
    """Whether a new process can find the class by its module and name."""
    return loaded(*path_of(kind)[:2]) is kind


def _home_of(kind: type) -> str:
    """Our package or a standard one, if it exports the class: the module inside it changes between versions."""
    package = kind.__module__.partition(".")[0]
    lasting = package == "agentserve" or package in sys.stdlib_module_names
    exported = lasting and getattr(sys.modules.get(package), kind.__qualname__, None) is kind
    return package if exported else kind.__module__


def loaded(module: str, name: str) -> Any:
    """What the path names, or None. Nothing is imported."""
    module, name = _MOVED.get((module, name), (module, name))
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def imported(module: str, name: str) -> Any:
    """What the path names once its module is imported, or None."""
    with suppress(ImportError):
        importlib.import_module(_MOVED.get((module, name), (module, name))[0])
    found = loaded(module, name)
    return loaded(_present_name(module), name) if found is None else found


def _present_name(module: str) -> str:
    """A file that was served as the script `app` may now be `shop.app`, or `app.app`."""
    inner = (name for name in [*sys.modules] if name.startswith(f"{module}.") and name.endswith(f".{module}"))
    return next(inner, None) or getattr(sys.modules.get(module), "__name__", module)


# The base of each class that had to be searched for. The class itself may be defined anew at any time.
_bases: dict[tuple[str, str], tuple[str, str]] = {}


def find_class(module: str, name: str) -> Any:
    """Raises LookupError if it is gone."""
    if isinstance(found := imported(module, name), type):
        return found
    # One that was defined in a function, or made from a generic model, has no path.
    path = (module, name)
    if base := _bases.pop(path, None):
        with suppress(LookupError):
            for kind in reversed(type.__subclasses__(find_class(*base))):
                if kind.__qualname__ == name and kind.__module__ == module:
                    _bases[path] = base
                    return kind
    unvisited: list[type] = [object]
    while unvisited:
        kind = unvisited.pop()  # subclasses are listed oldest first
        if kind.__qualname__ == name and kind.__module__ == module:
            _bases[path] = (kind.__bases__[0].__module__, kind.__bases__[0].__qualname__)
            return kind
        unvisited += type.__subclasses__(kind)
    if (present := _present_name(module)).count(".") > module.count("."):
        with suppress(LookupError):
            return find_class(present, name)
    raise LookupError(f"the type {name} no longer exists in {module}")
