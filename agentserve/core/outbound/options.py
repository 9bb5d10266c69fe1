"""The options that `ctx.call` and the clients share, and what their callbacks are given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypedDict

from agentserve.core.calls import Call
from agentserve.core.clock import Duration
from agentserve.core.problems import Problem

# (method, url, headers, body) to (status, body). It follows no redirect and bounds what it reads.
Http: TypeAlias = Callable[[str, str, Mapping[str, str], bytes], Awaitable[tuple[int, bytes]]]


@dataclass(frozen=True, slots=True)
class Progress:
    """What a skill has reported with `ctx.progress`. `on_progress` is given one."""

    done: float
    """How much is done, in the skill's own unit."""
    total: float | None = None
    """How much there is in all, if that is known."""
    message: str | None = None
    """Words to show beside it."""


@dataclass(frozen=True, slots=True)
class Question:
    """What a skill asks with `ctx.ask`. `on_ask` is given one, and returns an answer that fits `schema`."""

    id: str
    """Names it in an answer."""
    text: str
    """The words to show."""
    schema: Mapping[str, Any] = field(default_factory=dict)
    """The JSON Schema of an answer."""
    refusal: Problem | None = None
    """Why the last answer was not taken, when it is asked again."""


@dataclass(frozen=True, slots=True)
class Approval(Question):
    """A question that only another caller, who has `scope`, may answer. `on_approval` is given one."""

    # Not a field of Question, which stored steps know by its fields.
    scope: str = field(kw_only=True)
    """What a caller needs to answer it."""


class TokenSource(ABC):
    """Subclass it to get tokens some other way."""

    @abstractmethod
    async def token(self, http: Http, parent: Call | None) -> str:
        """A token for one outgoing call. `parent` is the call whose skill makes it. Raises a Problem."""

    def forget(self, token: str) -> bool:
        """The token was refused. Returns whether asking again could give another."""
        return False


Secret: TypeAlias = str | TokenSource | Callable[[], str | Awaitable[str]]
# A mapping gives each origin its own, and all others none.
Secrets: TypeAlias = Secret | Mapping[str, Secret] | None


class CallDefaults(TypedDict, total=False):
    """Given to a client, these hold for all its calls. `timeout` is apart, since its type varies."""

    token: Secrets
    api_key: Secrets
    meta: Mapping[str, str] | None
    conversation: str | None
    on_conversation: Callable[[str], object] | None  # told the id, by a skill that has a conversation
    retries: int
    version: str | None
    transport: str | Sequence[str] | None
    window: int | None
    on_progress: Callable[[Progress], object] | None
    on_ask: Callable[[Question], Any] | None


class CallOptions(CallDefaults, total=False):
    skill: str | None  # the skill or tool to call, in place of any that the URI names
    inputs: Iterable[Any] | AsyncIterable[Any] | None
    device: str | None  # the one of a fleet to call, through its MQTT broker
    wait_for_device: bool  # if it is offline, the broker keeps the call until the timeout
    idempotency_key: str | None
    webhook: str | None
    on_task: Callable[[str], object] | None  # told the id when a call turns out to be a task
    on_approval: Callable[[Approval], object] | None  # told that the task waits for another caller's
    on_restart: Callable[[], object] | None  # the chunks so far are void, and will come again
    on_result: Callable[[Any], object] | None  # told the result, which `stream` does not yield after chunks
    invite_questions: bool  # False: `on_ask` changes neither the transport nor the call into a task
    cancel_task: bool  # a task that the call follows is cancelled when the call is given up


class ContextOptions(CallOptions, total=False):
    timeout: Duration | None
