"""The one error vocabulary: RFC 9457 problems for callers, and set-up errors for operators."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from numbers import Integral
from typing import Any, NamedTuple, Self

# As in pyproject.toml. The libraries are named because `agentserve` on PyPI is someone else's package.
REQUIREMENTS = {
    "redis": ["pydocket>=0.36,<0.37", "redis>=8.2"],
    "postgres": ["asyncpg>=0.32"],
    "mcp": ["mcp>=2.4,<2.5", "mcp-types"],
    "a2a": ["a2a-sdk>=1.4,<2"],
    "otel": ["opentelemetry-sdk>=1.46", "opentelemetry-exporter-otlp>=1.46"],
    "registry": ["huggingface-hub>=2.8", "numpy>=2", "onnxruntime>=1.32", "tokenizers>=1.0,<2"],
    "matrix": ["aiohttp>=3.10", "matrix-nio>=0.26,<0.27"],
    "openai": ["openai>=3.76,<4"],
    "ag-ui": ["ag-ui-protocol>=1.0,<2"],
    "pydantic-ai": ["pydantic-ai-slim>=2.84,<3"],
    "langgraph": [
        "langchain-core>=1.9,<1.10",
        "langgraph>=1.3,<1.4",
        "langgraph-checkpoint>=4.4.2,<4.5",
        "langgraph-prebuilt>=1.2,<1.3",
    ],
    "openai-agents": ["openai-agents>=0.30,<0.31"],
}
TYPE_PREFIX = "urn:agentserve:problem:"


class StatusRow(NamedTuple):
    """What an HTTP status is called in other vocabularies."""

    codes: tuple[str, ...]  # the first is the default
    grpc: str


STATUSES: Mapping[int, StatusRow] = {
    400: StatusRow(("invalid-input", "malformed"), "INVALID_ARGUMENT"),
    401: StatusRow(("unauthenticated",), "UNAUTHENTICATED"),
    403: StatusRow(("forbidden",), "PERMISSION_DENIED"),
    404: StatusRow(("not-found", "agent-not-found", "skill-not-found", "task-not-found"), "NOT_FOUND"),
    405: StatusRow(("method-not-allowed",), "UNIMPLEMENTED"),
    406: StatusRow(("not-acceptable",), "FAILED_PRECONDITION"),
    409: StatusRow(("conflict", "input-required"), "FAILED_PRECONDITION"),
    410: StatusRow(("gone",), "NOT_FOUND"),
    413: StatusRow(("too-large",), "RESOURCE_EXHAUSTED"),
    415: StatusRow(("unsupported-media-type",), "INVALID_ARGUMENT"),
    422: StatusRow(("invalid-input", "idempotency-mismatch"), "INVALID_ARGUMENT"),
    429: StatusRow(("rate-limited",), "RESOURCE_EXHAUSTED"),
    499: StatusRow(("cancelled",), "CANCELLED"),
    500: StatusRow(("internal", "interrupted"), "INTERNAL"),
    502: StatusRow(("bad-gateway",), "INTERNAL"),  # UNAVAILABLE would invite a retry of started work
    503: StatusRow(("unavailable",), "UNAVAILABLE"),
    504: StatusRow(("timeout",), "DEADLINE_EXCEEDED"),
}
_STATUS_OF = {code: status for status, row in reversed(list(STATUSES.items())) for code in row.codes}
# Python 3.13 gave these new phrases, and a code must not depend on the interpreter.
_RENAMED = {414: "URI Too Long", 416: "Range Not Satisfiable"}
_MEMBERS = frozenset({"type", "title", "status", "detail", "instance", "code"})
# A problem's members sit beside these in a frame, so it may not carry its own.
_FRAME_MEMBERS = frozenset({"id", "event", "seq"})


def status_row(status: int) -> StatusRow:
    """The table's row for a status; one that is not listed takes the general row of its class."""
    if status in STATUSES:
        return STATUSES[status]
    phrase = _RENAMED.get(status) or (HTTPStatus(status).phrase if status in set(HTTPStatus) else "error")
    code = phrase.lower().replace(" ", "-").replace("'", "")
    return StatusRow((code,), "FAILED_PRECONDITION" if status < 500 else "INTERNAL")


class Problem(Exception):
    """A failure that the caller is told about, the same on every transport.

    Further keyword arguments become members of the problem document. `headers` reach HTTP
    callers only, so any fact that all callers need belongs in a member too.
    Raises ValueError for a status outside 400 to 599, or a member that frames reserve.
    """

    def __init__(
        self,
        status: int,
        detail: str = "",
        *,
        code: str | None = None,
        title: str | None = None,
        type: str | None = None,
        instance: str | None = None,
        headers: Mapping[str, str] | None = None,
        **extensions: Any,
    ) -> None:
        if not isinstance(status, int | Integral) or not 400 <= status <= 599:
            raise ValueError(f"A problem's status is from 400 to 599, not {status!r}.")
        if taken := _FRAME_MEMBERS.intersection(extensions):
            raise ValueError(f"Frames reserve the member {min(taken)!r}; give it another name.")
        super().__init__(status, detail)
        self.status = int(status)
        """The HTTP status, on every transport."""
        self.code = code or status_row(status).codes[0]
        """What a program tells it by, such as `not-found`."""
        self.title = title or self.code.replace("-", " ").capitalize()
        """The kind of failure, in a few words."""
        self.detail = str(detail) or self.title
        """What went wrong this time."""
        self.type = type or TYPE_PREFIX + self.code
        """By default `urn:agentserve:problem:` and the code."""
        self.instance = instance
        """Names the request that failed, as the server's log does."""
        self.headers = dict(headers or {})
        """For HTTP callers only."""
        self.extensions = extensions
        """The document's further members, such as `retry_after`."""
        # Set on another agent's problem, which must not pass for this agent's own.
        self.upstream: str | None = None

    def __str__(self) -> str:
        return f"{self.status} {self.code}: {self.detail}"

    @classmethod
    def of(cls, code: str, detail: str, **members: Any) -> Self:
        """A problem with one of the built-in codes, which fixes its status. Raises KeyError for another."""
        return cls(_STATUS_OF[code], detail, code=code, **members)

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """Read a problem document or an error frame, whatever it leaves out or gets wrong."""
        status = document.get("status")
        texts = {name: value for name in _MEMBERS if isinstance(value := document.get(name), str)}
        problem = cls(
            status if isinstance(status, int) and 400 <= status <= 599 else 502,
            texts.get("detail", ""),
            code=texts.get("code"),
            title=texts.get("title"),
            type=texts.get("type"),
            instance=texts.get("instance"),
        )
        problem.extensions = {
            name: value for name, value in document.items() if name not in _MEMBERS | _FRAME_MEMBERS
        }
        return problem

    @property
    def errors(self) -> list[dict[str, str]]:
        """For `invalid-input`, each fault as a JSON `pointer` and a `detail`."""
        return list(self.extensions.get("errors", ()))

    def to_dict(self) -> dict[str, Any]:
        """The problem document of RFC 9457, with `code` and any further members."""
        document = {
            "type": self.type,
            "title": self.title,
            "status": self.status,
            "detail": self.detail,
            "code": self.code,
        }
        if self.instance is not None:
            document["instance"] = self.instance
        return document | self.extensions


class SetupError(Exception):
    """The server cannot start. The message is the whole story: the cause and the remedy."""


class DefinitionError(SetupError):
    """A skill or an agent is defined in a way that cannot be served."""


def unavailable(detail: str, retry_after: int = 1, **members: Any) -> Problem:
    """A refusal before any work began, which the caller may retry after `retry_after` seconds."""
    return Problem.of("unavailable", detail, retry_after=retry_after, **members)


def with_error_object(problem: Problem) -> Problem:
    """A copy that is also the error object of draft-cui-ai-agent-discovery-invocation."""
    copy = Problem.from_dict(problem.to_dict() | {"error": {"code": problem.code, "message": problem.detail}})
    copy.headers = problem.headers
    return copy


def stalled(seconds: float) -> Problem:
    return Problem.of("timeout", f"The caller read nothing for {seconds:g} s (stall_timeout).")


def too_large(what: str, limit: int) -> Problem:
    return Problem.of("too-large", f"{what} is larger than the limit of {limit} bytes (max_message).")


def quoted(text: object) -> str:
    """A caller's text, cut short and escaped so that it is safe in a message or a log line."""
    shown = repr(text)
    return shown if len(shown) <= 80 else shown[:76] + "..." + shown[-1]


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; or nothing."""
    import difflib  # only a mistake needs it

    nearest = difflib.get_close_matches(name[:80], list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


class MissingExtra(SetupError):
    """`cause` is shown too, since the library may be there but too old or broken."""

    def __init__(self, feature: str, extra: str, cause: ImportError) -> None:
        super().__init__(
            f"{feature} needs the {extra} extra ({cause}). Install it with "
            f"`pip install {shlex.join(REQUIREMENTS[extra])}`, "
            f"or with `pip install '.[{extra}]'` in agentserve's source folder."
        )
