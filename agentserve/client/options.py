"""What a caller may say about a call, beside its URI and parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any
from urllib.parse import quote

from agentserve.core.clock import Duration, unchecked_seconds
from agentserve.core.devices import checked_name
from agentserve.core.meta import CONVERSATION
from agentserve.core.outbound.options import CallDefaults, CallOptions
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem, quoted, suggestion

BINDINGS = ("https", "wss", "grpc", "mqtt", "unix")

_AS_META = {
    "version": "x-agent-version",
    "idempotency_key": "idempotency-key",
    "webhook": "webhook",
    "conversation": CONVERSATION,
}
_META_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_NOT_IN_META = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_SURROGATES = re.compile("[\ud800-\udfff]+")
_OURS = frozenset({"host", "accept", "content-type", "content-length", "transfer-encoding", "connection"})


class Defaults(CallDefaults, total=False):
    timeout: Duration | None
    device: str | None
    wait_for_device: bool


class TestDefaults(CallDefaults, total=False):
    principal: Principal | str | None
    answers: Sequence[Any] | Mapping[str, Any] | None


class Options(Defaults, CallOptions, TestDefaults):
    """A `Client` refuses those that are for a `TestClient` only."""


class ConversationOptions(Options, total=False):
    """An operator names another caller's conversation by its `owner`, a subject, and if need be the other two."""

    owner: str | None
    issuer: str | None
    tenant: str | None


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
        if name == "timeout":
            positive_seconds(value, "timeout")
        if name in ("retries", "window") and not (_is_whole(value) and value >= (name == "window")):
            raise ValueError(f"{name} is a whole number, at least {int(name == 'window')}, not {value!r}.")
        # An empty one would begin a new conversation with each call, and HTTP would drop the spaces.
        if name == "conversation" and not (str(value) and str(value) == str(value).strip()):
            raise ValueError("conversation is an id that is not empty, and has no space at either end.")
        if name == "device":
            checked_name(value)
        if name == "transport" and not set(transports_of(value)) <= set(BINDINGS):
            raise ValueError(f"transport is one or more of {', '.join(BINDINGS)}, not {value!r}.")


def positive_seconds(duration: Duration, name: str) -> float:
    """Raises ValueError."""
    seconds = unchecked_seconds(duration)
    if not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ValueError(f"{name} is a positive number of seconds, not {duration!r}.")
    return float(seconds)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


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
        if not text.isascii():  # with U+FFFD for them, the keys of two files could become one
            text = meta[name] = _SURROGATES.sub(lambda found: quote(found[0], errors="surrogatepass"), text)
        check_meta_value(name, text)
    return meta


def check_meta_value(name: str, text: str) -> None:
    if _NOT_IN_META.search(text):  # the value may be a secret, so it is not shown
        raise Problem.of("malformed", f"The value for {name} holds a line break or a control character.")
