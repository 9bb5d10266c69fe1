"""What there is to record in each type: its fields, or the content that it is rebuilt from."""

from __future__ import annotations

import dataclasses
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import UTC, timedelta, timezone
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic import BaseModel

from agentserve.tasks.workflow.recording.classes import imported, loaded, native_bases, slots_of
from agentserve.tasks.workflow.recording.libraries import arrays, frames, images, rows


def _construct(base: Any, kind: Any, *content: Any) -> Any:
    return base.__new__(kind, *content)


def _initialise(base: Any, kind: Any, *content: Any) -> Any:
    built = base.__new__(kind)
    base.__init__(built, *content)
    return built


def _load_mapping(base: Any, kind: Any, items: dict[Any, Any], factory: Any = None) -> Any:
    built = _initialise(base, kind, *([factory] if base is defaultdict else []))
    for key, item in items.items():
        base.__setitem__(built, key, item)
    return built


def _load_clock(base: Any, kind: Any, fold: int, *content: Any) -> Any:
    return base.__new__(kind, *content, fold=fold)


def _load_timezone(base: Any, kind: Any, *content: Any) -> Any:
    return timezone(*content) if content else UTC


class Form(NamedTuple):
    """How a type is taken apart and put together, without the methods that a subclass may have replaced."""

    dump: Callable[[Any], tuple[Any, ...]] = lambda value: ()
    load: Callable[..., Any] = _construct  # takes the type, the subclass, and what `dump` gave
    covered: tuple[str, ...] = ()  # attributes that `load` sets
    library: bool = False  # `load` chooses the class and sets its private attributes, so no subclass fits


def _library(dump: Callable[[Any], tuple[Any, ...]], load: Callable[..., Any], *covered: str) -> Form:
    return Form(dump, lambda base, kind, *content: load(*content), covered, library=True)


_DAY = ("year", "month", "day")
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
_TEXT = Form(lambda value: (str.__str__(value),))
_BYTES = Form(lambda value: (bytes(memoryview(value)),))
SECRET = Form(lambda value: (value.get_secret_value(),), _initialise, ("_secret_value",))
ARRAY = Form(arrays.dump_array, arrays.load_array, ("real", "imag"))
# Listed by name, so that none is imported before it is needed. The name is also the tag.
FORMS = {
    "builtins.int": Form(lambda value: (hex(int.__int__(value)), 16)),
    "builtins.float": Form(lambda value: (float.__float__(value),)),
    "builtins.complex": Form(attrgetter("real", "imag")),
    "builtins.str": _TEXT,
    "builtins.bytes": _BYTES,
    "builtins.bytearray": Form(_BYTES.dump, _initialise),
    "builtins.range": Form(attrgetter("start", "stop", "step")),
    "builtins.tuple": Form(lambda value: (list(tuple.__iter__(value)),)),
    "builtins.list": Form(lambda value: (list.copy(value),), _initialise),
    "builtins.set": Form(lambda value: (list(set.__iter__(value)),), _initialise),
    "builtins.frozenset": Form(lambda value: (list(frozenset.__iter__(value)),)),
    "builtins.dict": Form(lambda value: (dict(dict.items(value)),), _load_mapping),
    "collections.OrderedDict": Form(lambda value: (dict(OrderedDict.items(value)),), _load_mapping),
    "collections.defaultdict": Form(
        lambda value: (dict(dict.items(value)), value.default_factory), _load_mapping
    ),
    "collections.deque": Form(lambda value: (list(deque.__iter__(value)), value.maxlen), _initialise),
    "collections.ChainMap": Form(),
    "collections.UserDict": Form(),
    "collections.UserList": Form(),
    "collections.UserString": Form(),
    "types.SimpleNamespace": Form(),
    "array.array": Form(lambda value: (value.typecode, value.tolist())),
    "re.Pattern": Form(attrgetter("pattern", "flags"), lambda base, kind, *content: re.compile(*content)),
    "decimal.Decimal": Form(lambda value: (Decimal.__str__(value),)),
    "fractions.Fraction": Form(attrgetter("numerator", "denominator")),
    "uuid.UUID": Form(lambda value: (value.hex,), _initialise),
    "datetime.datetime": Form(attrgetter("fold", *_DAY, *_CLOCK), _load_clock),
    "datetime.time": Form(attrgetter("fold", *_CLOCK), _load_clock),
    "datetime.date": Form(attrgetter(*_DAY)),
    "datetime.timedelta": Form(
        lambda value: tuple(
            vars(timedelta)[unit].__get__(value) for unit in ("days", "seconds", "microseconds")
        )
    ),
    "datetime.timezone": Form(lambda value: () if value is UTC else value.__getinitargs__(), _load_timezone),
    "zoneinfo.ZoneInfo": Form(lambda value: (str.__str__(value.key),)),
    "pydantic_core.TzInfo": Form(lambda value: (value.utcoffset(None).total_seconds(),)),
    "dateutil.tz.tzutc": Form(load=lambda base, kind: base()),
    "dateutil.tz.tzoffset": Form(
        lambda value: (value.tzname(None), value.utcoffset(None)), _initialise, ("_name", "_offset")
    ),
    "pydantic.Secret": SECRET,
    "pydantic.SecretStr": SECRET,
    "pydantic.SecretBytes": SECRET,
    "numpy.ndarray": ARRAY,
    "numpy.generic": ARRAY,
    "numpy.str_": _TEXT,
    "numpy.bytes_": _BYTES,
    "numpy.dtype": _library(arrays.dump_dtype, arrays.make_dtype),
    "pandas.DataFrame": _library(frames.dump_frame, frames.load_frame),
    "pandas.Series": _library(frames.dump_series, frames.load_series),
    "pandas.Index": _library(frames.dump_index, frames.load_index, "sortorder"),
    "pandas.api.extensions.ExtensionArray": _library(frames.dump_array, frames.load_array),
    "pandas.api.extensions.ExtensionDtype": _library(frames.dump_dtype, frames.load_dtype),
    "pandas.Timestamp": _library(frames.dump_timestamp, frames.load_timestamp),
    "pandas.Timedelta": Form(lambda value: (value.asm8,), library=True),
    "pandas.Period": _library(attrgetter("ordinal", "freq"), frames.load_period),
    "pandas.Interval": Form(attrgetter("left", "right", "closed"), _initialise, library=True),
    "pandas.tseries.offsets.BaseOffset": _library(frames.dump_offset, frames.load_offset),
    "pandas.api.typing.NAType": _library(lambda value: (), lambda: imported("pandas", "NA")),
    "pandas.api.typing.NaTType": _library(lambda value: (), lambda: imported("pandas", "NaT")),
    "sqlalchemy.Row": _library(rows.dump_result, rows.load_result),
    "sqlalchemy.RowMapping": _library(rows.dump_result, lambda *content: rows.load_result(*content)._mapping),
    "PIL.TiffImagePlugin.IFDRational": Form(
        attrgetter("numerator", "denominator"), _initialise, library=True
    ),
    "PIL.Image.Image": _library(images.dump_image, images.load_image, *images.ATTRIBUTES),
}


class Layout(NamedTuple):
    """What there is to record in a class's instances."""

    tag: str | None  # of the nearest base in `FORMS`
    base: Any
    fields: dict[str, Any] | None  # of a model, a dataclass, an attrs class, a row or a named tuple
    slots: dict[str, Any]
    table: bool


@lru_cache(maxsize=1024)
def layout_of(kind: Any) -> Layout:
    tags = {loaded(*tag.rsplit(".", 1)): tag for tag in FORMS}
    base = next((each for each in kind.__mro__ if each in tags), object)
    table = rows.is_table(kind)
    fields: dict[str, Any] | None = None
    if issubclass(kind, BaseModel):
        base, fields = BaseModel, kind.model_fields
    elif base is object and dataclasses.is_dataclass(kind):
        fields = dataclass_fields(kind)
    elif base is tuple and hasattr(kind, "_asdict") and hasattr(kind, "_fields"):
        fields = dict.fromkeys(kind._fields)
    elif base is object and not hasattr(kind, "__get_pydantic_core_schema__"):
        if table:
            fields = dict.fromkeys(rows.column_names(kind), dataclasses.field())
        elif hasattr(kind, "__attrs_attrs__") and native_bases(kind)[0] is object:
            fields = {field.name: _as_dataclass_field(field.default) for field in kind.__attrs_attrs__}
    return Layout(tags.get(base), base, fields, slots_of(kind, base), table)


def dataclass_fields(kind: Any) -> dict[str, Any]:
    return {field.name: field for field in dataclasses.fields(kind)}


def _as_dataclass_field(default: Any) -> Any:
    """For a field of an attrs class. A default that needs the instance counts as none."""
    if isinstance(default, loaded("attr", "Factory")):
        return (
            dataclasses.field() if default.takes_self else dataclasses.field(default_factory=default.factory)
        )
    return dataclasses.field() if default is loaded("attr", "NOTHING") else dataclasses.field(default=default)
