"""What a skill sees of a conversation, and the port behind it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from agentserve.core.messages import Message

State = TypeVar("State", default=dict[str, Any])

HISTORY = 200


class Conversation(Generic[State]):
    """The state and the messages that a caller's turns share. `Conversation[Model]` types the state.

    It is given to a skill or a dependency that has a parameter of this type. A unit test may make its own.
    """

    def __init__(self, id: str = "", state: State | None = None, messages: Iterable[Message] = ()) -> None:
        self.id = id
        """What the caller names it by."""
        self.state: State = {} if state is None else state  # type: ignore[assignment]
        """Change it or replace it. It is saved if the turn succeeds."""
        self.messages: list[Message] = list(messages)
        """The latest whole turns before this one, oldest first. Changing the list saves nothing."""
        self.added: list[Message] = []
        """What `add` has been given in this turn."""

    def add(self, message: Message) -> None:
        """Save a message if the turn succeeds. Raises TypeError for anything but a Message."""
        if not hasattr(type(message), "_incoming"):
            raise TypeError(
                f'add takes a Message, as in Message.of("Noted.", role="assistant"), not {type(message).__name__}.'
            )
        self.added.append(message)


class Turn(Protocol):
    """One call's part in a conversation."""

    def conversation(self, model: Any) -> Conversation[Any]:
        """For a parameter with that type of state, or None for a bare one."""


class TurnOptions(NamedTuple):
    """What a chat front end asks of a turn, beyond its message. No caller can set these directly."""

    # The client's copy of what came before. It counts only in a conversation that has no turns yet.
    history: Sequence[Message] = ()
    stored: bool = True  # if not, `history` is all that there is, and no conversation is read or written
    regenerate: bool = False  # answer a stored message again, dropping what follows it
    after: str | None = None  # a stored message's id: drop what follows it
    instructions: Sequence[Message] = ()  # they lead `talk.messages` in this turn alone, and are not saved
