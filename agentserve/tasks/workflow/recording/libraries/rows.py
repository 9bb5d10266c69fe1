"""SQLAlchemy's rows: instances of mapped classes, and the tuples that a query gives."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

from agentserve.core.values.writing import rows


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
    from sqlalchemy.exc import InvalidRequestError
    from sqlalchemy.ext.mutable import Mutable
    from sqlalchemy.orm.attributes import instance_state

    state = instance_state(row)
    columns = rows.columns(row)
    for name in state.expired_attributes.intersection(columns):
        rows.load(row, name)
    if state.persistent and state.async_session is None:  # so the first run could load its deferred columns
        for name in state.unloaded.intersection(columns):
            with suppress(InvalidRequestError):  # unless the query forbade that
                rows.load(row, name)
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


def column_names(kind: type) -> list[str]:
    """The attributes of a mapped class that hold its columns."""
    from sqlalchemy.orm import class_mapper

    return class_mapper(kind).column_attrs.keys()


def dump_result(row: Any) -> tuple[Any, ...]:
    """The argument of `load_result`, for a `Row` or a `RowMapping`."""
    mapping = getattr(row, "_mapping", row)
    names, values = list(map(str.__str__, mapping)), list(mapping.values())
    if len(set(names)) < len(values):
        return values, names
    return (dict(zip(names, values, strict=True)),)


def load_result(values: Any, names: list[str] | None = None) -> Any:
    """A `Row`. Its columns are found by name or position, and no longer by their `Column` objects."""
    from sqlalchemy.engine import result_tuple

    return result_tuple(names)(values) if names else result_tuple(list(values))(values.values())
