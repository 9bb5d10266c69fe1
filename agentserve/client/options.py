"""What a caller may say about a call, beside its URI and parameters."""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from agentserve.client.messages import Progress, Question
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem, quoted, suggestion

if TYPE_CHECKING:
    from agentserve.security.tokens import TokenSource

Secret: TypeAlias = "str | TokenSource | Callable[[], str | Awaitable[str]]"
# A mapping gives each origin its own, and all others none.
Secrets: TypeAlias = "Secret | Mapping[str, Secret] | None"

BINDINGS = ("https", "wss", "grpc", "mqtt", "unix")

_AS_META = {"version": "x-agent-version", "idempotency_key": "idempotency-key", "webhook": "webhook"}
_META_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_NOT_IN_META = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_OURS = frozenset({"host", "accept", "content-type", "content-length", "transfer-encoding", "connection"})


class Defaults(TypedDict, total=False):
    """Given to a client, these hold for all its calls."""

    token: Secrets
    api_key: Secrets
    meta: Mapping[str, str] | None
    timeout: float | None
    retries: int
    version: str | None
    transport: str | Sequence[str] | None
    window: int | None
    on_progress: Callable[[Progress], object] | None
    on_ask: Callable[[Question], Any] | None


class Options(Defaults, total=False):
    inputs: Iterable[Any] | AsyncIterable[Any] | None
    idempotency_key: str | None
    webhook: str | None
    on_task: Callable[[str], object] | None  # told the id when a call turns out to be a task
    on_restart: Callable[[], object] | None  # the chunks so far are void, and will come again
    on_result: Callable[[Any], object] | None  # told the result, which `stream` does not yield after chunks
    invite_questions: bool  # False: `on_ask` changes neither the transport nor the call into a task
    cancel_task: bool  # a task that the call follows is cancelled when the call is given up
    # For a TestClient only.
    principal: Principal | str | None
    answers: Sequence[Any] | Mapping[str, Any] | None


DEFAULT_NAMES = frozenset(Defaults.__annotations__)
TEST_NAMES = frozenset({"principal", "answers"})
CALL_NAMES = frozenset(Options.__annotations__) - TEST_NAMES


def check_options(options: Mapping[str, Any], known: frozenset[str]) -> None:
    for name, value in options.items():
        if name not in known:
            hint = suggestion(name, known)
            if not hint and known >= CALL_NAMES:
                hint = f" A skill's parameters go in a mapping, as in call(uri, {{{name!r}: ...}})."
            raise TypeError(f"There is no option {name!r}.{hint}")
        if value is None:
            continue
        if name == "timeout" and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"timeout is a positive number of seconds, not {value!r}.")
        if name in ("retries", "window") and not (type(value) is int and value >= (name == "window")):
            raise ValueError(f"{name} is a whole number, at least {int(name == 'window')}, not {value!r}.")
        if name == "transport" and not set(transports_of(value)) <= set(BINDINGS):
            raise ValueError(f"transport is one or more of {', '.join(BINDINGS)}, not {value!r}.")


def transports_of(given: str | Sequence[str]) -> Sequence[str]:
    return (given,) if isinstance(given, str) else given


def meta_of(options: Options) -> dict[str, str]:
    """Raises `malformed` for an entry that could not travel the same on every transport."""
    meta = {name.lower(): str(value) for name, value in (options.get("meta") or {}).items()}
    for option, name in _AS_META.items():
        if (value := options.get(option)) is not None:
            meta[name] = str(value)
    for name, text in meta.items():
        if not _META_NAME.fullmatch(name) or name in _OURS:
            raise Problem.of("malformed", f"{quoted(name)} cannot be a name in meta.")
        check_meta_value(name, text)
    return meta


def check_meta_value(name: str, text: str) -> None:
    if _NOT_IN_META.search(text):  # the value may be a secret, so it is not shown
        raise Problem.of("malformed", f"The value for {name} holds a line break or a control character.")
