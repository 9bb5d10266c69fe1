"""Reads instances of the classes that SQLAlchemy maps, SQLModel's tables among them, without importing it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

_STATE = "_sa_instance_state"


def is_row(value: Any) -> bool:
    """Whether SQLAlchemy tracks the value."""
    return hasattr(type(value), "_sa_class_manager") and _STATE in vars(value)


def columns(row: Any) -> list[str]:
    """The names of its column attributes, loaded or not."""
    return list(vars(row)[_STATE].mapper.column_attrs.keys())


def relationships(row: Any) -> list[str]:
    """The names of its relationships, loaded or not."""
    return list(vars(row)[_STATE].mapper.relationships.keys())


def load(row: Any, name: str) -> Any:
    """An attribute, fetched if it is expired or deferred. Raises whatever SQLAlchemy does if it cannot be."""
    state = vars(row)[_STATE]
    session = state.session
    if state.async_session and state.persistent and name in state.unloaded and name in state.mapper.columns:
        raise RuntimeError("An async session loads only when awaited.")  # trying would drop a coroutine
    # Reading a row must not write its session's pending changes.
    with session.no_autoflush if session is not None else nullcontext():
        return getattr(row, name)


def remedy(row: Any, cause: str) -> str:
    """What to do when loading an attribute has failed with the exception that `cause` names."""
    state = vars(row)[_STATE]
    in_query = "Load a deferred column or a relationship in the query, with undefer() or selectinload()."
    if state.session is None:
        why, refresh = "its session is closed", "Before it closes, call session.refresh(row)"
    elif state.async_session is not None:
        why, refresh = "an async session loads only when awaited", "Call `await session.refresh(row)`"
    else:
        return f"This attribute is not loaded, and loading it failed with {cause}. {in_query}"
    return (
        f"This attribute is not loaded, and {why}. "
        f"{refresh} after the commit, or open the session with expire_on_commit=False. {in_query}"
    )
