"""What a node returns, as it is recorded."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.types import Command, Overwrite, Send
from pydantic import BaseModel


@dataclasses.dataclass
class Given:
    """Stands for a stretch of the messages that the node was given, which many a node returns again."""

    start: int
    stop: int


@dataclasses.dataclass
class Sent:
    """Stands for a `Send`."""

    node: str
    arg: Any
    timeout: Any


@dataclasses.dataclass
class Fields:
    """Stands for a state model, whose list of messages would not accept a `Given`."""

    model: BaseModel
    messages: Any


def messages_in(state: Any, key: str = "messages") -> list[Any]:
    found = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    return [*found] if isinstance(found, list | tuple) else []


def ids_of(messages: list[Any]) -> set[str | None]:
    return {getattr(each, "id", None) for each in messages}


def with_messages(update: Any, change: Callable[[Any], Any]) -> Any:
    """A graph's input or a node's output, with `change` applied to each that it writes to `messages`."""
    if isinstance(update, Command):
        return dataclasses.replace(update, update=with_messages(update.update, change))
    if isinstance(update, list):
        return [with_messages(each, change) for each in update]
    if isinstance(update, dict) and (written := update.get("messages")) is not None:
        return update | {"messages": _each(written, change)}
    if isinstance(update, BaseModel) and (written := messages_in(update)):
        return update.model_copy(update={"messages": _each(written, change)})
    return update


def _each(written: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(written, Overwrite):
        return Overwrite(_each(written.value, change))
    return [*map(change, written)] if isinstance(written, list) else change(written)


def as_message(value: Any, ids: Iterator[str]) -> Any:
    """With an id, since the one that LangGraph would give it differs on a rerun."""
    with contextlib.suppress(ValueError, LookupError, TypeError, NotImplementedError):
        [message] = convert_to_messages([value])
        return message if message.id else message.model_copy(update={"id": next(ids)})
    return value


class Packer:
    """Make it before the node runs, since that may change its messages in place."""

    def __init__(self, state: Any) -> None:
        self._given = messages_in(state)
        self._places = {id(each): (number, _fields(each)) for number, each in enumerate(self._given)}
        self.ids = ids_of(self._given)

    def was_given(self, message: Any) -> bool:
        return id(message) in self._places

    def pack(self, value: Any) -> Any:
        if isinstance(value, Send):
            return Sent(value.node, self.pack(value.arg), value.timeout)
        if isinstance(value, BaseModel) and (messages := messages_in(value)):
            return Fields(value.model_copy(update={"messages": []}), self.pack(messages))
        if type(value) is not list:
            return _within(value, self.pack)
        packed: list[Any] = []
        for item in value:
            number, before = self._places.get(id(item), (0, None))
            # The last one is often edited more deeply than this would see.
            if before is None or before != _fields(item) or number == len(self._given) - 1:
                packed.append(self.pack(item))
            elif packed and isinstance(packed[-1], Given) and packed[-1].stop == number:
                packed[-1].stop += 1
            else:
                packed.append(Given(number, number + 1))
        return packed

    def unpack(self, value: Any) -> Any:
        if isinstance(value, Sent):
            return Send(value.node, self.unpack(value.arg), timeout=value.timeout)
        if isinstance(value, Fields):
            return value.model.model_copy(update={"messages": self.unpack(value.messages)})
        if type(value) is not list:
            return _within(value, self.unpack)
        return [
            each
            for item in value
            for each in (
                self._given[item.start : item.stop] if isinstance(item, Given) else [self.unpack(item)]
            )
        ]


def _fields(message: Any) -> dict[str, Any] | None:
    if isinstance(message, BaseMessage):
        return dict(vars(message))
    return dict(message) if isinstance(message, dict) else None


def _within(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Command):
        return dataclasses.replace(value, update=change(value.update), goto=change(value.goto))
    if isinstance(value, Overwrite):
        return Overwrite(change(value.value))
    if type(value) is tuple:
        return tuple(map(change, value))
    return {key: change(item) for key, item in value.items()} if type(value) is dict else value
