"""Core schemas for the types of numpy and pandas, which are looked for only once a program has loaded them."""

from __future__ import annotations

import copy
import math
import re
import sys
import typing
from collections.abc import Callable
from datetime import timezone
from functools import partial
from typing import Any

from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from agentserve.core.values.checking import fault_at
from agentserve.core.values.writing.refusals import Unsendable
from agentserve.core.values.writing.undeclared import key_text

# For each kind of dtype: the JSON type of an item, and the Python types that it is made of.
_ITEMS: dict[str, tuple[str, set[type]]] = {
    "b": ("boolean", {bool}),
    "i": ("integer", {int, float}),
    "u": ("integer", {int, float}),
    "f": ("number", {int, float}),
    "U": ("string", {str}),
}
_ABSTRACT = {
    **dict.fromkeys(("floating", "inexact"), "float64"),
    **dict.fromkeys(("integer", "signedinteger"), "int64"),
    "unsignedinteger": "uint64",
}
_LARGEST_EXACT_FLOAT = 2**53


def array_type_schema(annotation: Any) -> Any:
    """None if the annotation is not a type of these libraries that JSON can hold."""
    cls = typing.get_origin(annotation) or annotation
    if (np := sys.modules.get("numpy")) is None or not isinstance(cls, type):
        return None
    if cls is np.ndarray:
        return _array_schema(np, *(typing.get_args(annotation) or (Any, Any)))
    if issubclass(cls, np.generic):
        return _scalar_schema(np, cls)
    if (pd := sys.modules.get("pandas")) is None:
        return None
    if cls is pd.Timestamp:
        return _timestamp_schema(pd)
    values = core_schema.list_schema(core_schema.any_schema())
    labelled = core_schema.dict_schema(core_schema.str_schema(), core_schema.any_schema())
    if cls is pd.Series:
        either = core_schema.union_schema([values, labelled])
        return _converted(cls, partial(_series, pd), either, _series_values, labelled)
    if cls is pd.DataFrame:
        rows = core_schema.list_schema(labelled)
        return _converted(cls, partial(_frame, pd), rows, _frame_rows, rows)
    return None


def _converted(
    cls: type, convert: Callable[[Any], Any], taken: Any, write: Callable[[Any], Any], sent: Any
) -> Any:
    """A type that is made of a value of the schema `taken`, and written as one of `sent`."""

    def read(value: Any, validate: Callable[[Any], Any]) -> Any:
        return value if isinstance(value, cls) else convert(validate(value))

    written = _written(cls, write, copy.deepcopy(sent))
    return core_schema.no_info_wrap_validator_function(read, taken, serialization=written)


def _written(cls: Any, write: Callable[[Any], Any] = lambda value: value, schema: Any = None) -> Any:
    def checked(value: Any) -> Any:
        if not isinstance(value, cls):  # so that a union tries its next branch
            raise PydanticSerializationUnexpectedValue(f"Unexpected {type(value).__name__}")
        return write(value)

    return core_schema.plain_serializer_function_ser_schema(
        checked, return_schema=schema or core_schema.any_schema()
    )


def _dtype(np: Any, scalar: Any) -> Any:
    """None for a type that JSON cannot hold."""
    scalar = typing.get_origin(scalar) or scalar
    try:
        dtype = np.dtype(_ABSTRACT.get(scalar.__name__, scalar))
    except (TypeError, AttributeError):
        return None
    return dtype if dtype.kind in _ITEMS and (dtype.kind != "f" or dtype.itemsize <= 8) else None


def _scalar_schema(np: Any, cls: Any) -> Any:
    if (dtype := _dtype(np, cls)) is None:
        return None
    plain: Any = {"type": {"b": "bool", "f": "float", "U": "str"}.get(dtype.kind, "int")}
    if dtype.kind in "iu":
        plain |= {"ge": int(np.iinfo(dtype).min), "le": int(np.iinfo(dtype).max)}

    def read(value: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(value, cls):
            return value
        valid = validate(value.item() if isinstance(value, np.generic) else value)
        return _array(np, dtype, 1, [value if type(value) is int else valid], nested=False)[0]

    python = {"b": bool, "f": float | int, "U": str}.get(dtype.kind, int)
    written = _written(
        cls | python, lambda value: value.item() if isinstance(value, cls) else value, dict(plain)
    )
    return core_schema.no_info_wrap_validator_function(read, plain, serialization=written)


def _array_schema(np: Any, shape: Any, of: Any = Any) -> Any:
    scalar = next(iter(typing.get_args(of)), Any)
    inferred = isinstance(scalar, typing.TypeVar) or (typing.get_origin(scalar) or scalar) in (
        Any,
        np.generic,
        np.number,
    )
    dtype = None if inferred else _dtype(np, scalar)
    if dtype is None and not inferred:
        return None
    axes = typing.get_args(shape)
    ndim = len(axes) if axes and ... not in axes else None
    item: dict[str, Any] = {} if dtype is None else {"type": _ITEMS[dtype.kind][0]}
    published = item if ndim or not item else {"anyOf": [item, {"type": "array"}]}
    for _ in range(ndim or 1):
        published = {"type": "array", "items": published}

    def read(value: Any) -> Any:
        return checked(value) if isinstance(value, np.ndarray) else _array(np, dtype, ndim, value)

    def checked(array: Any) -> Any:
        if array.ndim != (ndim or array.ndim or 1):
            raise ValueError(f"The array has {array.ndim} dimensions, not {ndim or 'one or more'}")
        kinds = None if dtype is None else {"f": "fiu", "i": "iu", "u": "iu"}.get(dtype.kind, dtype.kind)
        if kinds and array.size and array.dtype.kind not in kinds:
            raise ValueError(f"The array holds {array.dtype}, not {dtype}. Convert it with astype")
        if kinds and np.any(getattr(array, "mask", False)):
            raise ValueError(f"The array has masked items, which are not {dtype}. Replace them with filled")
        if kinds == "iu" and array.size and not np.can_cast(array.dtype, dtype):
            limits = np.iinfo(dtype)
            if int(array.min()) < limits.min or int(array.max()) > limits.max:
                raise ValueError(
                    f"The array holds a number out of the range of {dtype}. Declare {array.dtype}"
                )
        return array

    def write(array: Any) -> Any:  # a dataclass's field has not been through `read`
        return checked(array).tolist() if array.dtype.kind in _ITEMS else array

    return core_schema.no_info_plain_validator_function(
        read,
        serialization=_written(np.ndarray, write),
        metadata={"pydantic_js_functions": [lambda *_: copy.deepcopy(published)]},
    )


def _array(np: Any, dtype: Any, ndim: int | None, value: Any, nested: bool = True) -> Any:
    """Left to itself, numpy would truncate 1.5, overflow 1e39, and turn [1, "a"] into two strings."""
    if not isinstance(value, list | tuple):
        raise ValueError("Input should be a valid array")
    cells = np.array(value, dtype=object)
    items = cells.ravel().tolist()
    found = set(map(type, items))
    if any(issubclass(kind, np.generic) for kind in found):  # in a list that a skill has returned
        items = [item.item() if isinstance(item, np.generic) else item for item in items]
        found = set(map(type, items))
    if list in found:
        raise ValueError("The rows of an array should all have one length")
    if ndim and cells.ndim != ndim:
        if value:
            raise ValueError(f"The array should have {ndim} dimensions, not {cells.ndim}")
        cells = cells.reshape((0,) * ndim)
    if dtype is None:
        first = type(items[0]) if items else float
        dtype = np.dtype(first if first in (bool, str) else "int64" if found == {int} else "float64")
    if found == {str} and len(items) * max(lengths := list(map(len, items))) > _room_for(sum(lengths)):
        raise ValueError("The strings differ too much in length for an array, which pads each to the longest")
    if found <= _ITEMS[dtype.kind][1]:
        array, doubtful = _cast(np, dtype, items, found)
    else:
        array, doubtful = None, range(len(items))
    for index in doubtful:
        if fault := _loss(np, dtype, items[index]):
            raise fault_at(map(int, np.unravel_index(index, cells.shape)) if nested else [], fault)
    return (np.array(items, dtype) if array is None else array).reshape(cells.shape)


def _room_for(sent: int) -> int:
    """How many cells input of that size may fill. With padding, n of them could otherwise take n * n."""
    return 100_000 + 20 * sent


def _cast(np: Any, dtype: Any, items: list[Any], found: set[type]) -> tuple[Any, Any]:
    """The array, if it can be made, and the indexes of the items that it may have changed."""
    try:
        with np.errstate(all="ignore"):
            array = np.array(items, dtype)
    except (OverflowError, ValueError):
        return None, range(len(items))
    if dtype.kind == "f":
        large = ~(abs(array) < 2 ** np.finfo(dtype).nmant)
        return array, np.flatnonzero(large | ((array == 0) & (np.array(items, "float64") != 0)))
    return array, range(len(items)) if float in found or str in found else ()


def _loss(np: Any, dtype: Any, item: Any) -> str | None:
    """Why the dtype cannot hold the item. A float may round a fraction, as every float does."""
    name, allowed = _ITEMS[dtype.kind]
    if type(item) not in allowed:
        return f"Input should be a valid {name}"
    if type(item) is float and not math.isfinite(item):
        return "Input should be a finite number"
    if dtype.kind == "U":
        return "numpy cannot hold a string that ends in U+0000" if item.endswith("\0") else None
    if dtype.kind in "iu":
        if type(item) is float and not (item.is_integer() and abs(item) < _LARGEST_EXACT_FLOAT):
            return "Input should be a valid integer"
        if not np.iinfo(dtype).min <= item <= np.iinfo(dtype).max:
            return f"This number is out of the range of {dtype}"
    if dtype.kind == "f":
        with np.errstate(all="ignore"):
            held = float(dtype.type(item)) if abs(item) <= sys.float_info.max else math.inf
        if math.isinf(held) or (item and not held):
            return f"This number is out of the range of {dtype}"
        if type(item) is int and held != item:
            return f"This integer cannot be held exactly by {dtype}"
    return None


def _timestamp_schema(pd: Any) -> Any:
    def read(value: Any, validate: Callable[[Any], Any]) -> Any:
        if isinstance(value, pd.Timestamp):
            return value
        valid = validate(value)
        moment = pd.Timestamp(valid.replace(tzinfo=valid.tzinfo and timezone(valid.utcoffset())))
        # A datetime has no nanoseconds.
        digits = re.search(r":\d\d[.,]\d{6}(\d{1,3})", value) if isinstance(value, str) else None
        return moment + pd.Timedelta(nanoseconds=int(digits[1].ljust(3, "0"))) if digits else moment

    written = _written(pd.Timestamp, pd.Timestamp.isoformat, core_schema.str_schema())
    return core_schema.no_info_wrap_validator_function(
        read, core_schema.datetime_schema(), serialization=written
    )


def _series(pd: Any, given: list[Any] | dict[str, Any]) -> Any:
    """Beside a null or a fraction, pandas would round a large integer to a float."""
    labels, values = (list(given), list(given.values())) if isinstance(given, dict) else (None, given)
    kinds = set(map(type, values))
    large = len(kinds) > 1 and any(type(one) is int and abs(one) > _LARGEST_EXACT_FLOAT for one in values)
    return pd.Series(values, labels, dtype=object if large else None)


def _series_values(series: Any) -> dict[str, Any]:
    """Never a list, as nothing tells the labels of `value_counts()` from the numbers of rows."""
    labelled = dict(zip(map(_label, series.index), _cells(series), strict=True))
    if len(labelled) < len(series):
        raise ValueError("The Series has a label twice. Call reset_index(drop=True) on it")
    return labelled


def _frame_rows(frame: Any) -> list[dict[str, Any]]:
    index = frame.index  # other integers than the rows' own numbers may be data, such as years
    if list(index.names) != [None] or index.dtype.kind not in "iu" or list(index) != [*range(len(index))]:
        frame = frame.reset_index(allow_duplicates=True)
    names = [_label(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise ValueError("The DataFrame has a name twice among its columns and its index. Rename one")
    columns = [_cells(column) for _, column in frame.items()]
    return [
        {name: cells[row] for name, cells in zip(names, columns, strict=True)} for row in range(len(frame))
    ]


def _label(label: Any) -> str:
    if isinstance(label, tuple):  # of several levels, which pandas pads with ""
        return ",".join(text for text in map(_label, label) if text)
    try:
        return key_text(label)
    except Unsendable:  # a period or an interval
        return str(label)


def _cells(series: Any) -> list[Any]:
    return [None if missing else cell for cell, missing in zip(series.tolist(), series.isna(), strict=True)]


def _frame(pd: Any, rows: list[dict[str, Any]]) -> Any:
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) * len(rows) > _room_for(sum(map(len, rows))):
        raise ValueError("The rows have too few keys in common to be a table")
    columns = {name: _series(pd, [row.get(name) for row in rows]) for name in names}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(rows)))
