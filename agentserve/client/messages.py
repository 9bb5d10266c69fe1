"""What passes between the client and its connectors, and what it hands to callbacks."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from agentserve.core.calls import Call, Event
from agentserve.core.frames.encoding import EventWithMeta, Frame
from agentserve.core.meta import CONVERSATION
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext

# Statuses after which the same request could succeed a little later.
PASSING = frozenset({408, 429, 502, 503})
ON_ASK_ADVICE = "Pass on_ask= to answer its questions."
_NO_TLS = " The server does not use TLS, so name a scheme without it, such as agent+mcp-http:// for MCP."
# By OpenSSL's name for the failure.
_TLS_HINTS = {
    "CERTIFICATE_VERIFY_FAILED": " To trust its issuer, pass ca= (--ca).",
    "WRONG_VERSION_NUMBER": _NO_TLS,
    "RECORD_LAYER_FAILURE": _NO_TLS,
}


class Update(NamedTuple):
    """One event of a call or a task, as `TaskHandle.watch` yields it."""

    kind: str
    """Such as `chunk`, `ask`, `result` or `error`."""
    data: Any = None
    """What it carries. For `error` and `rejected`, that is the Problem."""
    seq: int | None = None
    """Its number in a task's log."""

    @classmethod
    def from_frame(cls, frame: Frame) -> Update:
        kind, seq = frame.get("event"), frame.get("seq")
        if kind is None and "status" in frame and "title" in frame:
            kind = "error"  # the draft's own form: a bare problem within the stream
        if (meta := frame.get("meta")) is not None and _conversation_in(meta):
            return naming(cls.from_frame({name: frame[name] for name in frame if name != "meta"}), meta)
        data = Problem.from_dict(frame) if kind in ("error", "rejected") else frame.get("data")
        return cls(str(kind), data, seq if type(seq) is int else None)

    @classmethod
    def from_event(cls, event: Event) -> Update:
        # Read back from its text, a problem shares nothing with the server's own.
        value = jsontext.loads(event.data)
        failed = event.kind in ("error", "rejected")
        update = cls(event.kind, Problem.from_dict(value) if failed else value, event.seq)
        return naming(update, event.meta) if type(event) is EventWithMeta else update


class NamingUpdate(Update):
    """One that came with its conversation's id. That is no field, since programs unpack the three."""

    conversation: str


def naming(update: Update, meta: Mapping[str, str]) -> Update:
    """With the id that a frame's meta or a reply's headers have, if any."""
    if (conversation := _conversation_in(meta)) is None:
        return update
    named = NamingUpdate(*update)
    named.conversation = conversation
    return named


def _conversation_in(meta: object) -> str | None:
    named = meta.get(CONVERSATION) if isinstance(meta, Mapping) else None
    return named if isinstance(named, str) and named else None


class Unreachable(Problem):
    """The connection to the agent failed."""

    def __init__(self, detail: str, sent: bool = False) -> None:
        super().__init__(503, detail, code="unreachable", sent=sent)
        self.sent = sent
        """False if the agent provably never got the call."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.detail, self.sent), self.__dict__

    @classmethod
    def dialling(cls, place: str, error: object) -> Unreachable:
        cause = _cause(error)
        hint = next((hint for sign, hint in _TLS_HINTS.items() if sign in cause), "")
        return cls(f"Cannot connect to {place}: {cause}.{hint}")

    @classmethod
    def losing(cls, place: str, error: object) -> Unreachable:
        return cls(f"The connection to {place} was lost ({_cause(error)}); the call may have run.", sent=True)


@dataclass(slots=True)
class ClientRequest:
    """A call or an operation, ready for any connector."""

    agent: str | None
    skill: str | None
    meta: dict[str, str]
    op: str = "call"
    params: bytes = b"{}"
    operands: Mapping[str, Any] | None = None
    inputs: AsyncIterator[bytes] | None = None
    eventful: bool = False  # the caller wants more than the last event
    answers: bool = False  # the caller can answer a question
    submitting: bool = False  # the caller wants a task, and nothing else will do
    raw: bool = False  # over HTTP: `inputs`, or else the chunks of the reply, are a file's own bytes
    window: int | None = None
    entry: Mapping[str, Any] | None = None  # the skill's, in the descriptor
    to_agentserve: bool = False  # the descriptor says so, and then every stream is of frames
    sole_skill: bool = False  # over HTTP: another's agent has no other, so its endpoint may take the call
    query: str = ""  # over HTTP: that of a URI which is called as it is written
    unlisted: Problem | None = None  # over HTTP: the registry's word, for when that URI has no route either
    prepare: Callable[[Call], None] | None = None  # in this process only
    # Over MQTT only.
    device: str | None = None
    waits_for_device: bool = False
    kept_for: float | None = None  # if no reply is awaited: how long the broker keeps it for its device
    reply_prefix: str | None = None  # as `CallTarget` has it


class Conversation(Protocol):
    """One request in flight."""

    async def next(self) -> Update:
        """Raises Unreachable, a Problem for an unreadable reply, or what the input stream raised."""

    def answer(self, question: str, data: bytes) -> None: ...

    async def aclose(self) -> None:
        """Always call it. It cancels a call that has not ended."""


class Connector(Protocol):
    """Reaches one endpoint."""

    @property
    def idle(self) -> bool: ...

    async def open(self, request: ClientRequest) -> Conversation: ...

    async def aclose(self) -> None: ...


def client_closed() -> Problem:
    return Problem.of("cancelled", "The client was closed.")


def bad_reply(detail: str) -> Problem:
    return Problem(502, detail, code="invalid-reply")


def _cause(error: object) -> str:
    if isinstance(error, TimeoutError):
        return "it timed out"
    return str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__


def problem_of(status: int, headers: Mapping[str, str], body: bytes) -> Problem:
    """Reads an HTTP refusal, whether it comes from an agent or from a proxy in front of one."""
    if not 400 <= status <= 599:
        place = f" to {quoted(headers['location'])}" if "location" in headers else ""
        return bad_reply(f"The agent answered with HTTP {status}{place}. A call follows no redirect.")
    document = jsontext.object_in(body) or {}
    error = document.get("error")
    if "detail" not in document and isinstance(error, dict) and isinstance(error.get("message"), str):
        # The error object of HAIDIP and JSON-RPC. Its code is the agent's own, so ours still follows the status.
        document = {**document, "detail": error["message"]}
    if not document.keys() & {"type", "title", "detail"}:
        text = body[:200].decode(errors="replace").strip()
        document = {"detail": f"The server answered HTTP {status}" + (f": {quoted(text)}" if text else ".")}
    if status == 422:  # from others this means invalid input, and our own 422 names its code
        document = {"code": "invalid-input", **document}
    if isinstance(document.get("detail"), list | dict):
        document = {**document, **_structured(document["detail"])}
    problem = Problem.from_dict({**document, "status": status})
    problem.headers = dict(headers)
    return problem


def _structured(detail: Any) -> dict[str, Any]:
    """FastAPI's `detail` may be any JSON, and for invalid input is a list of faults."""
    errors = [
        {"pointer": jsontext.json_pointer(fault["loc"][1:]), "detail": str(fault["msg"])}
        for fault in (detail if isinstance(detail, list) else ())
        if isinstance(fault, dict) and isinstance(fault.get("loc"), list) and "msg" in fault
    ]
    if not errors:
        return {"detail": jsontext.dumps(detail).decode()[:1000]}
    shown = "; ".join(f"{fault['pointer']}: {fault['detail']}" for fault in errors[:3])
    return {"detail": f"The input is not valid. {shown}", "errors": errors}


def header_value(name: str, text: str) -> str:
    """An entry of `meta`, as HTTP can carry it. Raises `malformed`."""
    if not text.isascii():
        raise Problem.of("malformed", f"Over HTTP, meta {quoted(name)} must be ASCII. Percent-encode it.")
    return text.strip()
