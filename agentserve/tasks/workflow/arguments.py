"""Steps' arguments as digests that are the same in any process.

`digest` names the records of tasks that are half done, so what it gives for a value must never change.
It sees only the type of an array or an object. `Contents` sees further, and tells such steps apart.
"""

from __future__ import annotations

import array
import hashlib
import inspect
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Mapping
from datetime import date, tzinfo
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple

from pydantic import SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from agentserve.tasks.workflow.recording.classes import attributes_of
from agentserve.tasks.workflow.recording.forms import FORMS, layout_of
from agentserve.tasks.workflow.recording.snapshots import fields_of

Reference = Callable[[], Any]

_PLAIN = (NoneType, bool, int, float, str)
_LITERAL = (bytes, bytearray, range)
_DEEPEST_ARGUMENT = 24
# An object with more values than this in it is more likely a service than data, and would hold up the loop.
_MOST_VALUES = 20_000
_BYTES_PER_VALUE = 256
_LANGCHAIN_ID = re.compile("'id':'lc_[0-9a-f-]{36}'")


class Contents(NamedTuple):
    """Digests of what `digest` leaves out."""

    arrays: str
    objects: str  # empty if there are none
    types: tuple[str, ...]  # of the objects
    opaque: tuple[Reference, ...]  # the objects that cannot be compared, such as connections


class _Opaque(Exception):
    """The object has state that cannot be read, or too much of it."""


def digest(value: Any, unseen: list[Any] | None = None) -> str:
    """Equal for equal data. Anything else counts only as its type, and is added to `unseen`."""
    describer = _Describer(([] if unseen is None else unseen).append, random_ids=True)
    return hash_of(describer.describe(value, _DEEPEST_ARGUMENT))


def identity_of(
    value: Any, unseen: list[Any], recorded: Container[str], alias: tuple[str, str] | None = None
) -> str:
    """`digest`, less the random ids that LangChain gives to messages, unless an older record has them.

    `alias` is a retry's id and that of its first task, which it counts as wherever it appears.
    """
    describer = _Describer(unseen.append)
    text = describer.describe(value, _DEEPEST_ARGUMENT)
    identity = hash_of(text.replace(*alias) if alias else text)
    return exact if describer.dropped_ids and (exact := digest(value)) in recorded else identity


class ContentReader:
    """Reads each object once, so that one which its steps change stays the same argument."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[Reference, str | None]] = {}

    def contents(self, unseen: list[Any]) -> Contents:
        arrays, objects, types, opaque = [], [], [], []
        for value in unseen:
            if _is_array(value) and (content := _content(value, sys.maxsize)) is not None:
                arrays.append(content)
                continue
            known = self._read.get(id(value))
            if known is None or known[0]() is not value:
                known = self._read[id(value)] = _reference(value), _content(value, _MOST_VALUES)
            objects.append(known[1] or "?")
            types.append(type(value).__qualname__)
            if known[1] is None:
                opaque.append(known[0])
        return Contents(
            hash_of(",".join(arrays)), hash_of(",".join(objects)) if objects else "", (*types,), (*opaque,)
        )


class _Describer:
    """`unseen` is told of each value whose description leaves something out."""

    def __init__(
        self,
        unseen: Callable[[Any], object],
        spend: Callable[[Any], object] | None = None,
        random_ids: bool = False,
    ) -> None:
        self.dropped_ids = 0
        self._random_ids = random_ids
        self._unseen = unseen
        self._spend = spend

    def describe(self, value: Any, depth: int) -> str:
        if self._spend is not None:
            self._spend(value)
        if type(value) in _PLAIN or isinstance(value, _LITERAL):
            return ascii(value)  # what `repr` escapes depends on the Unicode version, and so on Python's
        if depth == 0:
            self._unseen(value)
            return "..."
        describe = self.describe
        if type(value) in (list, tuple):
            return f"[{','.join([describe(item, depth - 1) for item in value])}]"
        if (
            members := value if type(value) is dict or isinstance(value, Mapping) else fields_of(value)
        ) is not None:
            pairs = (
                f"{describe(key, depth - 1)}:{describe(item, depth - 1)}" for key, item in members.items()
            )
            text = "{" + ",".join(sorted(pairs)) + "}"
            if members is not value and not self._random_ids and _is_langchain(value.__class__):
                text, dropped = _LANGCHAIN_ID.subn("'id':None", text)
                self.dropped_ids += dropped
            return text
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [describe(item, depth - 1) for item in value]
            return "[" + ",".join(sorted(items) if isinstance(value, set | frozenset) else items) + "]"
        if inspect.isroutine(value) or inspect.isclass(value):
            if (owner := bound_object(value)) is not None:
                self._unseen(owner)
            return str(getattr(value, "__qualname__", ""))
        if hasattr(value, "__next__"):  # reading it would use it up
            return self._type_of(value)
        if isinstance(value, SecretStr | SecretBytes):
            self._unseen(value)
        try:
            return ascii(to_jsonable_python(value, fallback=self._type_of))
        except (TypeError, ValueError):  # as for pandas's NaT, or a path that holds a lone surrogate
            if isinstance(value, str | PurePath | Enum | date):
                return ascii(str(value))
            return self._type_of(value)

    def _type_of(self, value: Any) -> str:
        self._unseen(value)
        return type(value).__qualname__


@lru_cache(maxsize=1024)
def _is_langchain(kind: Any) -> bool:
    return any(each.__module__.startswith("langchain_core.") for each in kind.__mro__)


def bound_object(function: Any) -> Any:
    """The object that a method belongs to, which is as much an argument as the others; or None."""
    return (
        function.__self__ if inspect.ismethod(function) and not inspect.isclass(function.__self__) else None
    )


def _content(value: Any, budget: int) -> str | None:
    """A digest of all that the value holds, or None if that cannot be had."""
    waiting, parts = deque([value]), []
    seen: dict[int, tuple[int, Any]] = {}

    def spend(part: Any) -> None:
        nonlocal budget
        budget -= len(part) // _BYTES_PER_VALUE + 1 if isinstance(part, str | bytes | bytearray) else 1
        if budget < (len(part) if isinstance(part, Mapping | list | set) else 0):
            raise _Opaque

    describer = _Describer(waiting.append, spend)
    try:
        while waiting:
            if id(member := waiting.popleft()) not in seen:
                seen[id(member)] = len(seen), member  # held, so that its id is not used again
                state = _array_state(member, budget) if _is_array(member) else _object_state(member)
                parts.append(type(member).__qualname__ + describer.describe(state, _DEEPEST_ARGUMENT))
            parts.append(str(seen[id(member)][0]))
    except Exception:  # also from the object's own methods
        return None
    return hash_of(",".join(parts))


def _is_array(value: Any) -> bool:
    """numpy and pandas are not imported: a program that has such a value has done that already."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    return (
        isinstance(value, array.array | memoryview)
        or (numpy is not None and isinstance(value, numpy.ndarray | numpy.generic))
        or (pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index))
    )


def _array_state(value: Any, budget: int) -> Any:
    if hasattr(value, "to_numpy"):
        return _taken_apart(value, budget)
    if isinstance(value, array.array):
        value = memoryview(value)
    if value.nbytes // _BYTES_PER_VALUE > budget:
        raise _Opaque
    if isinstance(value, memoryview):
        return [value.format, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    items = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
    return [str(value.dtype), value.shape, items]


def _taken_apart(value: Any, budget: int) -> Any:
    """A library's value as a record has it, so that it is the same argument once it has been replayed."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if kind in (list, tuple):
        if len(value) <= budget and set(map(type, value)).issubset(_PLAIN):
            return hash_of(ascii(value))  # a column of text, in one pass
        return [_taken_apart(item, budget) for item in value]
    if kind is dict:
        return {key: _taken_apart(item, budget) for key, item in value.items()}
    tag = layout_of(kind).tag
    if tag and FORMS[tag].library:
        return [tag, _taken_apart(FORMS[tag].dump(value), budget)]
    if tag in ("numpy.ndarray", "numpy.generic"):
        return _taken_apart(_array_state(value, budget), budget)
    return str(value) if isinstance(value, tzinfo) else value


def _object_state(value: Any) -> Any:
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, SecretStr | SecretBytes):
        raise _Opaque  # a digest of a short secret would give it away
    if (fields := fields_of(value)) is not None:
        return fields
    kind: Any = type(value)
    layout = layout_of(kind)
    if layout.tag and FORMS[layout.tag].library:
        return _taken_apart(value, _MOST_VALUES)
    if layout.fields is not None:  # of an attrs class, or a row, whose expired columns must not be loaded
        held = attributes_of(value, layout.slots, ["_sa_instance_state", "_attrs_cached_hash"])
        if not held:
            raise _Opaque
        return held
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        raise _Opaque  # its own way of being copied may have effects
    _, _, state, items, pairs = value.__reduce_ex__(2)  # raises for state that is kept outside Python
    if not state or items or pairs:
        raise _Opaque
    return state


def _reference(value: Any) -> Reference:
    """Weak where it can be, so that a file which nobody else holds is still closed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def hash_of(text: str) -> str:
    """A digest of text."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
