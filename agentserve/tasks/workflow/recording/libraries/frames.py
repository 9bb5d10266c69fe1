"""pandas's values, through its public interface, so that a record outlives an upgrade of pandas.

Each `dump` gives the arguments of its `load`. They may be further values of pandas or NumPy.
"""

from __future__ import annotations

from typing import Any


def dump_frame(frame: Any) -> tuple[Any, ...]:
    import numpy

    dtype, *others = set(frame.dtypes) or [None]
    columns: Any
    if not others and isinstance(dtype, numpy.dtype) and not dtype.hasobject:
        columns = frame.to_numpy()  # which may have thousands of columns
    else:
        # By name where that is possible, so that a refusal can give it.
        named = frame.columns.is_unique and all(type(label) is str for label in frame.columns)
        columns = {
            label if named else at: _values(column) for at, (label, column) in enumerate(frame.items())
        }
    return columns, frame.index, frame.columns, frame.attrs, frame.flags.allows_duplicate_labels


def load_frame(columns: Any, index: Any, labels: Any, attrs: Any, duplicates: bool) -> Any:
    import pandas

    if isinstance(columns, dict):
        # With their dtypes, or pandas would infer better ones for objects.
        columns = {key: pandas.Series(each, dtype=each.dtype, copy=False) for key, each in columns.items()}
    frame = pandas.DataFrame(columns, index=pandas.RangeIndex(len(index)))
    frame.index, frame.columns, frame.attrs = index, labels, attrs
    frame.flags.allows_duplicate_labels = duplicates
    return frame


def dump_series(series: Any) -> tuple[Any, ...]:
    return _values(series), series.index, series.name, series.attrs, series.flags.allows_duplicate_labels


def load_series(values: Any, index: Any, name: Any, attrs: Any, duplicates: bool) -> Any:
    import pandas

    series = pandas.Series(values, index, values.dtype, name, copy=False)
    series.attrs, series.flags.allows_duplicate_labels = attrs, duplicates
    return series


def _values(column: Any) -> Any:
    import numpy

    return column.to_numpy() if isinstance(column.dtype, numpy.dtype) else column.array


def dump_index(index: Any) -> tuple[Any, ...]:
    import pandas

    if isinstance(index, pandas.RangeIndex):
        return range(index.start, index.stop, index.step), index.name
    if isinstance(index, pandas.MultiIndex):
        return list(zip(index.levels, index.codes, strict=True)), list(index.names)
    regular = isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex)
    return _values(index), index.name, index.freq if regular else None


def load_index(values: Any, name: Any, frequency: Any = None) -> Any:
    import pandas

    if isinstance(values, range):
        return pandas.RangeIndex.from_range(values, name)
    if isinstance(values, list):
        levels, codes = zip(*values, strict=True)
        return pandas.MultiIndex(levels, codes, names=name)
    index = pandas.Index(values, values.dtype, name=name, tupleize_cols=False)
    return index if frequency is None else type(index)(index, freq=frequency)


def dump_array(array: Any) -> tuple[Any, ...]:
    import pandas
    from pandas import arrays

    dtype = array.dtype
    if type(array) is arrays.NumpyExtensionArray:
        return array.to_numpy(), "numpy"
    if isinstance(array, arrays.IntegerArray | arrays.FloatingArray | arrays.BooleanArray):
        return array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0)), "masked", array.isna()
    if isinstance(array, arrays.DatetimeArray) and array.tz is not None:
        return array.tz_convert(None).to_numpy(), "zoned", _zone(array)
    if isinstance(array, arrays.DatetimeArray | arrays.TimedeltaArray | arrays.SparseArray):
        return array.to_numpy(), "items", dtype
    if isinstance(array, arrays.PeriodArray):
        return array.asi8, "periods", dtype
    if isinstance(array, arrays.IntervalArray):
        return array.left, "intervals", array.right, array.closed
    if isinstance(array, pandas.Categorical):
        return array.codes, "codes", dtype
    if isinstance(dtype, pandas.StringDtype):
        return array.to_numpy(object, na_value=None).tolist(), "items", dtype
    if not array.equals(pandas.array(items := list(array), dtype)):
        raise ValueError("the array is more than its items")
    return items, "items", dtype


def load_array(values: Any, layout: str, *more: Any) -> Any:
    import pandas
    from pandas import arrays

    match layout:
        case "numpy":
            return arrays.NumpyExtensionArray(values)
        case "masked":
            kinds = {"b": arrays.BooleanArray, "f": arrays.FloatingArray}
            return kinds.get(values.dtype.kind, arrays.IntegerArray)(values, *more)
        case "zoned":
            return pandas.array(values).tz_localize("UTC").tz_convert(*more)
        case "periods":
            return arrays.PeriodArray(values, *more)
        case "intervals":
            return arrays.IntervalArray.from_arrays(values, *more)
        case "codes":
            return pandas.Categorical.from_codes(values, dtype=more[0])
    return pandas.array(values, *more)


def dump_dtype(dtype: Any) -> tuple[Any, ...]:
    import pandas

    if isinstance(dtype, pandas.CategoricalDtype):
        return "CategoricalDtype", dtype.categories, dtype.ordered
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return "DatetimeTZDtype", dtype.unit, _zone(dtype)
    if isinstance(dtype, pandas.IntervalDtype):
        return "IntervalDtype", dtype.subtype, dtype.closed
    if isinstance(dtype, pandas.SparseDtype):
        return "SparseDtype", dtype.subtype, dtype.fill_value
    if isinstance(dtype, pandas.StringDtype):
        return "StringDtype", dtype.storage, *([] if dtype.na_value is pandas.NA else [dtype.na_value])
    if load_dtype(dtype.name) != dtype:
        raise ValueError("the dtype is more than its name")
    return (dtype.name,)


def load_dtype(name: str, *arguments: Any) -> Any:
    import pandas

    if arguments:
        return _subclass(pandas, name, pandas.api.extensions.ExtensionDtype)(*arguments)
    return pandas.api.types.pandas_dtype(name)


def dump_timestamp(moment: Any) -> tuple[Any, ...]:
    return moment.asm8, _zone(moment)


def load_timestamp(utc: Any, zone: Any) -> Any:
    import pandas

    moment = pandas.Timestamp(utc)
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _zone(value: Any) -> Any:
    """pandas 2 makes a pytz zone of a name."""
    return getattr(value.tz, "zone", None) or value.tz


def load_period(ordinal: int, frequency: Any) -> Any:
    import pandas

    return pandas.Period(ordinal=ordinal, freq=frequency)


def dump_offset(offset: Any) -> tuple[Any, ...]:
    options = {name: item for name, item in offset.kwds.items() if name != "calendar"}
    content = type(offset).__name__, offset.n, offset.normalize, options
    if (
        hasattr(offset, "calendar") and offset.calendar is not None
    ):  # which the other options imply, as a rule
        implied = load_offset(*content).calendar
        if any(
            list(getattr(implied, part)) != list(getattr(offset.calendar, part))
            for part in ("weekmask", "holidays")
        ):
            raise ValueError("the offset has a calendar of its own")
    return content


def load_offset(name: str, count: int, normalize: bool, options: dict[str, Any]) -> Any:
    from pandas.tseries import offsets

    return _subclass(offsets, name, offsets.BaseOffset)(count, normalize, **options)


def _subclass(module: Any, name: str, base: type) -> Any:
    """A record must not be able to call whatever it names."""
    if not issubclass(found := getattr(module, name), base):
        raise TypeError(f"{name} is not a {base.__name__}")
    return found
