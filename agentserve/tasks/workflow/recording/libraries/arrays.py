"""NumPy's arrays, scalars and dtypes."""

from __future__ import annotations

from typing import Any


def dump_array(value: Any) -> tuple[Any, ...]:
    """The arguments of `load_array`, for an array or a NumPy scalar."""
    import numpy

    array = numpy.asarray(value)
    content: Any
    if not array.dtype.hasobject:
        content = array.tobytes()
    elif array.dtype.names:
        content = [array[name] for name in array.dtype.names]
    else:
        content = array.ravel().tolist()
    return content, *dump_dtype(array.dtype), array.shape, "F" if array.flags.fnc else "C"


def load_array(base: Any, kind: Any, content: Any, described: Any, shape: Any, order: Any) -> Any:
    """An array that owns its memory and can be written to, or a scalar if `kind` is a scalar type."""
    import numpy

    dtype = make_dtype(described)
    array = numpy.ndarray(shape, dtype, order=order)
    if not dtype.hasobject:
        if array.nbytes:
            array[...] = numpy.frombuffer(content, dtype).reshape(shape)
    elif dtype.names:
        for name, column in zip(dtype.names, content, strict=True):
            array[name] = column
    else:
        # One at a time, or NumPy would take items that are lists for a further dimension.
        for index, item in zip(numpy.ndindex(*shape), content, strict=True):
            array[index] = item
    if base is numpy.generic:
        return array[()]
    return array if kind is base else array.view(kind)


def dump_dtype(dtype: Any) -> tuple[Any]:
    """The argument of `make_dtype`."""
    described = _describe_dtype(dtype)
    if make_dtype(described) != dtype or dtype.metadata:
        raise ValueError("the dtype has no description")
    return (described,)


def _describe_dtype(dtype: Any) -> Any:
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": dtype.names,
            "formats": [_describe_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
            "record": dtype.type.__name__ == "record",
        }
    if dtype.subdtype:
        return _describe_dtype(dtype.base), dtype.shape
    if dtype.kind == "T":
        return {name: getattr(dtype, name) for name in ("coerce", "na_object") if hasattr(dtype, name)}
    # `longlong` is a type of its own, although it is spelt like `int64`.
    return dtype.byteorder + dtype.char if dtype.char in "qQ" else dtype.str


def make_dtype(described: Any) -> Any:
    import numpy

    if isinstance(described, str):
        return numpy.dtype(described)
    if isinstance(described, tuple):
        return numpy.dtype((make_dtype(described[0]), described[1]))
    if "names" in described:
        fields = described | {"formats": [make_dtype(each) for each in described["formats"]]}
        return numpy.dtype((numpy.record, numpy.dtype(fields)) if fields.pop("record") else fields)
    return numpy.dtypes.StringDType(**described)
