"""Python's own equivalents of other libraries' values. It looks only at libraries that are loaded already."""

from __future__ import annotations

import dataclasses
import io
import sys
from collections.abc import Mapping
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any

from agentserve.core.values.writing import rows
from agentserve.core.values.writing.refusals import Unsendable, unloaded

_PER_SECOND = {"ns": 9, "ps": 12, "fs": 15, "as": 18}  # as powers of ten


def native(value: Any) -> Any:
    """The value as a built-in type, or itself if it has no such form. Its members are not converted.

    Raises Unsendable.
    """
    if is_missing(value):
        return None
    if is_instance(value, "numpy", "ndarray", "generic"):
        return _from_numpy(value)
    if is_instance(value, "array", "array") or is_instance(value, "pandas", "Index"):
        return value.tolist()
    if is_instance(value, "pandas.api.extensions", "ExtensionArray"):
        return list(value)
    if isinstance(value, memoryview):
        return value.tobytes() if value.format in ("B", "c") else value.tolist()
    return value


def members(value: Any) -> dict[str, Any] | None:
    """The named members of a record that Pydantic does not know, or None for any other value.

    Raises Unsendable.
    """
    if rows.is_row(value):
        return _from_row(value, set())
    if is_instance(value, "sqlalchemy.engine", "Row"):
        return _by_column(value, list(value._fields), list(value))
    if is_instance(value, "sqlalchemy.engine", "RowMapping"):
        return _by_column(value, list(value), list(value.values()))
    if is_instance(value, "sqlite3", "Row"):
        return _by_column(value, value.keys(), list(value))
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if (fields := getattr(type(value), "__attrs_attrs__", None)) is not None:
        return {getattr(field, "alias", field.name): attribute(value, field.name) for field in fields}
    return None


def attribute(value: Any, name: str) -> Any:
    """A field of a record, loaded if it is a row's. Raises Unsendable."""
    if rows.is_row(value):
        try:
            return rows.load(value, name)
        except Exception as error:
            raise unloaded(value, error).under(name) from error
    try:
        return getattr(value, name)
    except AttributeError:
        raise Unsendable(value, "This field was never set. Set it, or give it a default.", [name]) from None


def is_instance(value: Any, module: str, *names: str) -> bool:
    """`isinstance` for classes of a module that may not be loaded, or only in part."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in names))


def is_file(value: Any) -> bool:
    """Whether it is an open file, a buffer in memory or the like."""
    return isinstance(value, io.IOBase) or is_instance(value, "tempfile", "_TemporaryFileWrapper")


def is_missing(value: Any) -> bool:
    """Whether it is a library's own mark for "no value"."""
    name = type(value).__name__
    if name in ("datetime64", "timedelta64"):
        return bool(value != value)
    package = type(value).__module__.partition(".")[0]
    return name in ("NAType", "NaTType", "MaskedConstant") and package in ("numpy", "pandas")


def with_nanoseconds(value: datetime | timedelta) -> Any:
    """Text for a time of pandas that is finer than the microseconds which Pydantic writes."""
    if is_instance(value, "pandas", "Timestamp") and value.nanosecond:  # type: ignore[union-attr]
        return value.isoformat().replace("+00:00", "Z")  # type: ignore[union-attr]
    if is_instance(value, "pandas", "Timedelta"):
        return _from_time(value.to_timedelta64())  # type: ignore[union-attr]
    return value


def _from_numpy(value: Any) -> Any:
    dtype = value.dtype
    # For these, `tolist` drops the names, gives a bare count of nanoseconds, or converts nothing.
    if not (dtype.names or dtype.kind in "mM" or dtype.char in "gG"):
        converted = value.tolist()
        return native(converted) if dtype.kind == "O" and not value.ndim else converted
    if value.ndim:
        return list(value.A if is_instance(value, "numpy", "matrix") else value)
    if dtype.names:
        return {name: value[name] for name in dtype.names}
    if is_missing(value := value[()]):
        return None
    if dtype.kind in "mM":
        return _from_time(value)
    number = complex(value) if dtype.kind == "c" else float(value)
    if number != value and value == value:
        raise Unsendable(value, "It has more digits than a float. Send float(value) or str(value).")
    return number


def _from_time(value: Any) -> Any:
    """A date, datetime or timedelta where one holds the value exactly, and otherwise ISO 8601 text."""
    unit, step = sys.modules["numpy"].datetime_data(value.dtype)
    is_moment = value.dtype.kind == "M"
    if unit in _PER_SECOND and (coarse := value.astype(f"{value.dtype.kind}8[us]")) == value:
        return coarse.item()
    if not isinstance(item := value.item(), int):
        return item
    if is_moment:
        return str(value)
    sign, count = "-" * (item < 0), abs(item) * step
    if unit in ("Y", "M"):
        return f"{sign}P{count}{unit}"
    if unit not in _PER_SECOND:
        raise Unsendable(value, "It has no unit, or is longer than a timedelta. Send it as a number.")
    seconds, fraction = divmod(count, 10 ** _PER_SECOND[unit])
    return f"{sign}PT{seconds}.{fraction:0{_PER_SECOND[unit]}}".rstrip("0") + "S"


def _by_column(row: Any, names: list[str], values: list[Any]) -> dict[str, Any]:
    if len(set(names)) < len(names):
        raise Unsendable(row, "Two of its columns have the same name. Give one another, with label() or AS.")
    return dict(zip(names, values, strict=True))


def _from_row(row: Any, seen: set[int]) -> dict[str, Any]:
    """Its columns and loaded relationships. A row that is met again has only its columns, which ends a cycle."""
    related = rows.relationships(row)
    fields = [field.name for field in dataclasses.fields(row)] if dataclasses.is_dataclass(row) else []
    found = {name: attribute(row, name) for name in [*fields, *rows.columns(row)] if name not in related}
    if id(row) not in seen:
        seen.add(id(row))
        found |= {name: _related(name, vars(row)[name], seen) for name in related if name in vars(row)}
    return found


def _related(step: Any, value: Any, seen: set[int]) -> Any:
    try:
        if value is None or rows.is_row(value):
            return None if value is None else _from_row(value, seen)
        if isinstance(value, Mapping):
            return {key: _related(key, item, seen) for key, item in value.items()}
        return [_related(index, item, seen) for index, item in enumerate(value)]
    except Unsendable as refusal:
        raise refusal.under(step) from refusal.__cause__
