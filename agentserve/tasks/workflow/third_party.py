"""NumPy arrays and SQLAlchemy rows as plain data. A library is imported only once one of its values is met."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, NamedTuple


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
    described = _describe_dtype(array.dtype)
    if _make_dtype(described) != array.dtype or array.dtype.metadata:
        raise ValueError("the dtype has no description")
    return content, described, array.shape, "F" if array.flags.fnc else "C"


def load_array(base: Any, kind: Any, content: Any, described: Any, shape: Any, order: Any) -> Any:
    """An array that owns its memory and can be written to, or a scalar if `kind` is a scalar type."""
    import numpy

    dtype = _make_dtype(described)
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


def _make_dtype(described: Any) -> Any:
    import numpy

    if isinstance(described, str):
        return numpy.dtype(described)
    if isinstance(described, tuple):
        return numpy.dtype((_make_dtype(described[0]), described[1]))
    if "names" in described:
        fields = described | {"formats": [_make_dtype(each) for each in described["formats"]]}
        return numpy.dtype((numpy.record, numpy.dtype(fields)) if fields.pop("record") else fields)
    return numpy.dtypes.StringDType(**described)


class Row(NamedTuple):
    """What an instance of a mapped class holds."""

    values: dict[str, Any]
    identity: tuple[Any, ...] | None  # its primary key in the database, if it has been saved
    changed: list[str]
    relationships: list[str]  # those that are loaded, which `values` leaves out


def is_table(kind: type) -> bool:
    """Whether SQLAlchemy maps the class, as it does an SQLModel with `table=True`."""
    return any("_sa_class_manager" in vars(each) for each in kind.__mro__)


def read_row(row: Any) -> Row:
    """Loads the columns that a commit expired, and raises whatever SQLAlchemy does if it cannot."""
    from sqlalchemy.ext.mutable import Mutable
    from sqlalchemy.orm.attributes import instance_state

    state = instance_state(row)
    columns = state.mapper.column_attrs.keys()
    # Recording a row must not write its session's pending changes.
    with state.session.no_autoflush if state.session else nullcontext():
        for name in state.expired_attributes.intersection(columns):
            getattr(row, name)
    related = [name for name in vars(row) if name in state.mapper.relationships]
    values = {name: item for name, item in vars(row).items() if item is not state and name not in related}
    plain_types: tuple[Any, ...] = (dict, list, set)
    for name, item in values.items():
        if isinstance(item, Mutable):  # `attach_row` has it tracked again
            values[name] = next((plain(item) for plain in plain_types if isinstance(item, plain)), item)
    changed = [name for name in columns if state.attrs[name].history.added]
    return Row(values, state.identity, changed, related)


def new_row(kind: type) -> Any:
    """An empty instance that SQLAlchemy tracks, made without `__init__`."""
    from sqlalchemy.orm import class_mapper

    return class_mapper(kind).class_manager.new_instance()


def attach_row(row: Any, saved: tuple[Any, list[str]] | None) -> None:
    """Give a filled row its identity and pending changes. If those are unknown, one with a key counts as saved."""
    from sqlalchemy.orm import attributes, make_transient_to_detached

    state, values = attributes.instance_state(row), vars(row)
    keys = [state.mapper.get_property_by_column(column).key for column in state.mapper.primary_key]
    current = {key: values.get(key) for key in keys}
    identity, changed = saved or (None if None in current.values() else current.values(), [])
    if identity is not None:
        values.update(zip(keys, identity, strict=True))
        make_transient_to_detached(row)
        for name in changed:
            if name in current:
                attributes.set_attribute(row, name, current[name])
            elif name in values:
                attributes.flag_modified(row, name)
    state.manager.dispatch.load(state, None)
