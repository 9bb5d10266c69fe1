"""Turns a value whose type is not declared into what Pydantic writes by the wire's rules."""

from __future__ import annotations

import base64
import dataclasses
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial, wraps
from pathlib import PurePath
from threading import get_ident
from typing import Any
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from agentserve.core.values.jsontext import well_formed
from agentserve.core.values.writing import foreign
from agentserve.core.values.writing.refusals import FILE, Unsendable
from agentserve.core.values.writing.sdk_models import is_sdk_model

SCALARS = frozenset({str, int, bool, float, type(None)})
_WRITTEN_BY_PYDANTIC = SCALARS | {date, datetime, time, timedelta, Decimal, UUID}
_READ_AGAIN = SCALARS | {dict, list, tuple}
_only_text = frozenset({str}).issuperset
_only_integers = frozenset({int}).issuperset

# For a class, the function that writes its instances by its own schema, or None if it has none.
Writers = Callable[[type], Callable[[Any], Any] | None]

# By thread, what came of reading each iterator in the value being written, which may be tried twice. The encoder
# clears it.
drained: dict[int, dict[Any, tuple[Any, Any]]] = {}


def plain_with(writers: Writers) -> Callable[[Any], Any]:
    """A function that converts a whole value. It is quick, and so does not say where a fault is."""

    def plain(value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is not dict and kind is not list and kind is not tuple:
            value, finished = unfold(value, writers)
            if finished:
                return value
        if type(value) is not dict:
            return [item if type(item) in SCALARS else plain(item) for item in value]
        if not _only_text(map(type, value)):
            value = with_plain_keys(value)
        return {key: item if type(item) in SCALARS else plain(item) for key, item in value.items()}

    return plain


def unfold(value: Any, writers: Writers) -> tuple[Any, bool]:
    """One level of a value, and whether that is all. If not, it is a dict or a list of unconverted members.

    A value that nothing here knows is left for Pydantic to write or refuse. Raises Unsendable.
    """
    kind: type = type(value)
    if kind in _WRITTEN_BY_PYDANTIC:
        return value, True
    if kind is dict or kind is list:
        return value, False
    if isinstance(value, Enum):
        return unfold(value.value, writers)
    if isinstance(value, BaseModel) and not isinstance(value, Mapping):
        write = None if is_sdk_model(kind) else writers(kind)
        return (write(value), True) if write else (_fields_of(value), False)
    if (converted := foreign.native(value)) is not value:
        return unfold(converted, writers)
    if (named := foreign.members(value)) is not None:
        return named, False
    if isinstance(value, Mapping):
        return dict(value.items()), False
    if isinstance(value, bytes | bytearray):
        return to_base64(value), True
    if isinstance(value, PurePath | UserString):
        return str(value), True
    if isinstance(value, Sequence | Set | ValuesView | Iterator) and not isinstance(value, str):
        return drain(value, declared=False), False
    if dataclasses.is_dataclass(kind):
        if write := writers(kind):
            return write(value), True
        return {field.name: foreign.attribute(value, field.name) for field in dataclasses.fields(kind)}, False
    return foreign.with_nanoseconds(value) if isinstance(value, datetime | timedelta) else value, True


def drain(items: Any, declared: bool = True) -> list[Any]:
    """The items as a list, which for an iterator is the same each time within one value. Raises Unsendable."""
    if not is_read_once(items):
        return list(items)

    def read() -> list[Any] | None:
        return None if foreign.is_file(items) and not _stands_for_lines(items, declared) else list(items)

    found: list[Any] | None = _once(id(items), read)
    if found is None:
        raise Unsendable(items, FILE)
    return found


def is_read_once(value: Any) -> bool:
    """Whether going through it uses it up."""
    return type(value) not in _READ_AGAIN and (isinstance(value, Iterator) or foreign.is_file(value))


def reading_once(serialiser: Callable[..., Any]) -> Callable[..., Any]:
    """A user's serialiser that is given an iterator may use it up, so a second try gets its first answer."""

    @wraps(serialiser)
    def call(*arguments: Any) -> Any:
        source = next(filter(is_read_once, arguments), None)
        if source is None or id(source) in drained.get(get_ident(), ()):  # which loses nothing
            return serialiser(*arguments)
        return _once((id(serialiser), id(arguments[0]), id(source)), partial(serialiser, *arguments))

    return call


def _stands_for_lines(file: Any, declared: bool) -> bool:
    """Where a list is declared, a text file may be past its heading, but not where writing has left it."""
    as_text = declared and hasattr(file, "encoding")
    if file.closed or not file.readable() or (hasattr(file, "getvalue") and not as_text):
        return False
    try:
        position = file.tell() if file.seekable() else 0
    except OSError:  # a text file does not tell while it is being iterated
        return as_text
    if not position or not as_text:
        return not position
    more = bool(file.read(1))
    file.seek(position)
    return more


def _once(key: Any, read: Callable[[], Any]) -> Any:
    """`read` is kept, and with it the objects whose ids are in the key."""
    known = drained.setdefault(get_ident(), {})
    if key not in known:
        try:
            known[key] = read, read()
        except Exception as error:
            known[key] = read, error
    if isinstance(found := known[key][1], Exception):
        raise found
    return found


def to_base64(value: bytes | bytearray) -> str:
    """Bytes as they travel."""
    return base64.b64encode(value).decode()


def with_plain_keys(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """With keys that Pydantic can write, no two alike. Raises Unsendable."""
    if _only_text(map(type, mapping)) or _only_integers(map(type, mapping)):
        return mapping
    return with_keys(mapping, key_text)


def with_keys(mapping: Mapping[Any, Any], convert: Callable[[Any], Any]) -> dict[Any, Any]:
    """Raises Unsendable if a value would be lost, because its key becomes that of another."""
    converted: dict[Any, Any] = {}
    for key, item in mapping.items():
        other = converted.setdefault(convert(key), item)
        if other is not item and not (type(other) is type(item) in SCALARS and other == item):
            reason = (
                'Two of its keys are the same in JSON, as 1 and "1" are. Give it keys that differ as text.'
            )
            raise Unsendable(mapping, reason, [convert(key)])
    return converted


def key_text(key: Any) -> str:
    """A key as it is written. Raises Unsendable."""
    if isinstance(plain := _plain_key(key), str):
        return well_formed(str.__str__(plain))
    try:
        return next(iter(to_jsonable_python({plain: None})))  # type: ignore[no-any-return]
    except (TypeError, ValueError):
        raise Unsendable(key, "It is a key, and has no form as text. Use a str or an int.") from None


def _plain_key(key: Any) -> Any:
    if type(key) in SCALARS:
        return key
    if isinstance(key, tuple):
        return tuple(foreign.native(part) for part in key)
    if isinstance(key := foreign.native(key), bytes):
        return to_base64(key)
    if isinstance(key, PurePath):
        return str(key)
    return foreign.with_nanoseconds(key) if isinstance(key, datetime | timedelta) else key


def _fields_of(model: BaseModel) -> dict[str, Any]:
    """What a model holds, whether or not that is of the declared types."""
    fields = type(model).model_fields.items()
    held = vars(model)  # reading a deprecated field as an attribute would warn
    found = {
        field.serialization_alias or name: held[name] if name in held else foreign.attribute(model, name)
        for name, field in fields
        if not field.exclude
    }
    return found | (model.model_extra or {})
