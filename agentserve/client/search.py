"""Searches a registry, or the agents of one server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict
from urllib.parse import urlsplit

from agentserve.client.errors import InvalidUri
from agentserve.client.messages import bad_reply, problem_of
from agentserve.client.net.web import request
from agentserve.client.resolving.documents import member
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext

if TYPE_CHECKING:
    import httpx2

PATIENCE = 30.0
_LARGEST_REPLY = 64 * 2**20


class SearchOptions(TypedDict, total=False):
    filters: Mapping[str, Any]
    top: int
    skip: int
    ranked: bool
    include_metadata: bool
    level: Literal["agent", "skill"]


@dataclass(frozen=True, slots=True)
class Hit:
    """All of it but the score is what the agent's publisher says."""

    id: str
    """The entry's id at the registry."""
    name: str
    """The agent's name."""
    description: str
    """What the agent does."""
    score: float | None
    """How well it fits the query; higher is better."""
    skill: str | None
    """The skill that fits best."""
    fields: Mapping[str, Any]
    """The whole result, as the registry sent it."""


class Hits(list[Hit]):
    """One page of the results of a search, as a list of `Hit`."""

    def __init__(self, answer: Any) -> None:
        results = answer.get("results") if isinstance(answer, dict) else None
        if not isinstance(results, list) or not all(isinstance(one, dict) and "id" in one for one in results):
            raise bad_reply("The answer is not that of a search: it has no `results` with ids.")
        super().__init__(map(_hit, results))
        self.fields: Mapping[str, Any] = answer
        """The whole answer, as the registry sent it."""
        self.total: int = member(answer, "count", int) or len(results)
        """The number of results on every page."""


def search_url(registry: str) -> str:
    """From the registry's base, with or without `/agents`, as a web address or an agent URI."""
    text = str(registry).strip()
    text = text.replace("agent://", "https://", text.startswith("agent://")).removeprefix("agent+")
    try:
        parts = urlsplit(text if "://" in text else f"https://{text}")
        usable = parts.scheme in ("https", "http") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query or " " in parts.netloc:
        shown = "it" if "@" in text else quoted(text)
        raise InvalidUri(
            f"A registry's address looks like https://registry.example.com, and {shown} does not."
        )
    base = parts.path.rstrip("/").removesuffix("/agents/search").removesuffix("/agents")
    return f"{parts.scheme}://{parts.netloc}{base}/agents/search"


async def registry_request(
    http: httpx2.AsyncClient, method: str, url: str, headers: Mapping[str, str], body: Any, timeout: float
) -> Any:
    """The answer's JSON. Raises a Problem."""
    sent = {**headers, "content-type": "application/json"}
    payload = None if body is None else jsontext.dumps(body)
    try:
        reply = await request(http, method, url, sent, payload, timeout, _LARGEST_REPLY)
    except TimeoutError:
        raise Problem.of("timeout", f"{url} did not answer within {timeout:g} s.") from None
    if not 200 <= reply.status < 300:
        raise problem_of(*reply)
    try:
        return jsontext.loads(reply.content, "The registry's answer") if reply.content else None
    except Problem as problem:
        raise bad_reply(problem.detail) from None


def _hit(result: Mapping[str, Any]) -> Hit:
    score = result.get("score")
    texts: Sequence[str] = [member(result, name, str) for name in ("name", "description", "operation")]
    scored = float(score) if isinstance(score, int | float) and 0 <= score <= 1 else None
    return Hit(str(result["id"]), texts[0], texts[1], scored, texts[2] or None, result)
