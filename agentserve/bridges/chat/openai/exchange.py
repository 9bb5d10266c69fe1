"""One request from an OpenAI client, and the plain answers to it."""

from __future__ import annotations

from typing import Any

from openai import BaseModel

from agentserve.bridges.chat.openai.errors import error_of
from agentserve.bridges.chat.request import ChatRequest
from agentserve.bridges.chat.turns import Turn
from agentserve.core import media
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.transports.http.replies import refusal_headers, respond


def encode(model: BaseModel) -> bytes:
    return model.model_dump_json(exclude_unset=True, by_alias=True).encode()


def as_text(value: Any) -> str:
    """A tool's arguments or its result, which these APIs carry in a string."""
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


class OpenAiRequest(ChatRequest):
    running: Turn | None = None  # the turn that it has begun or answered

    async def answer(self, body: bytes) -> None:
        await respond(self.http, 200, self._headers({"cache-control": "no-store"}), body)

    async def fail(self, problem: Problem) -> None:
        """The SDKs retry a 408, 409, 429 or 5xx with no idempotency key, which would run the agent again."""
        self.refusal(problem)
        headers = refusal_headers(problem)
        turned_away = problem.status == 429 or problem.extensions.get("started") is False
        started = self.running is not None and self.running.started
        if self.http.scope["method"] == "POST" and (started or not turned_away):
            headers["x-should-retry"] = "false"
        body = jsontext.dumps({"error": error_of(problem)})
        await respond(self.http, problem.status, self._headers(headers), body)

    def _headers(self, more: dict[str, str]) -> dict[str, str]:
        return {**self.headers, **more, "content-type": media.JSON}
