"""What happens in a turn, in no protocol's words. `Begun` is first, and one of `Ending` is last."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from agentserve.conversations.replies import Piece
from agentserve.core.problems import Problem

# Tokens by kind and `cost`, for the whole turn so far, as a task's `usage` has them.
Usage: TypeAlias = Mapping[str, Any] | None


@dataclass(frozen=True)
class Question:
    id: str  # unique among all turns
    text: str
    schema: Mapping[str, Any]
    expires: str
    approval: bool
    tool_call: str | None


@dataclass(frozen=True)
class Begun:
    """A stream that goes on `after` a question leaves out the `earlier` parts, which the client has."""

    reply: str  # the id of the stored reply
    after: Question | None = None
    earlier: Sequence[Piece] = ()


@dataclass(frozen=True)
class TextStart:
    """Nothing else comes between it and its `TextEnd`. An id may start again, to add to that part."""

    kind: str  # `text` or `reasoning`
    id: str


@dataclass(slots=True)  # one for each token, and a frozen one takes three times as long to make
class TextDelta:
    kind: str
    id: str
    text: str  # never empty


@dataclass(frozen=True)
class TextEnd:
    kind: str
    id: str


@dataclass(frozen=True)
class WholePart:
    """A tool call, a tool result or a file, as JSON has it. A file has `data`, in base64, or else a `url`."""

    part: Piece


@dataclass(frozen=True)
class Restarted:
    """All parts so far are void, `earlier` ones too. A rerun that only repeats them is not announced."""


@dataclass(frozen=True)
class Waiting:
    """For an approval that another caller must give. The stream goes on after it."""

    text: str


@dataclass(frozen=True)
class Passed:
    """A question that has been answered, or has expired."""

    question: Question


@dataclass(frozen=True)
class Asked:
    """The turn waits for its user's answer."""

    question: Question
    usage: Usage = None


@dataclass(frozen=True)
class Finished:
    usage: Usage = None


@dataclass(frozen=True)
class Stopped:
    usage: Usage = None


@dataclass(frozen=True)
class Failed:
    """If `ongoing`, only the stream has failed, and the turn can be followed again."""

    problem: Problem
    usage: Usage = None
    ongoing: bool = False


Ending: TypeAlias = Asked | Finished | Stopped | Failed
ChatEvent: TypeAlias = (
    Begun | TextStart | TextDelta | TextEnd | WholePart | Restarted | Waiting | Passed | Ending
)
Send: TypeAlias = Callable[[ChatEvent], Awaitable[None]]
