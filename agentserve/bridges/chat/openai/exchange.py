"""One request from an OpenAI client, and the plain answers to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from openai import BaseModel

from agentserve.bridges.chat.openai.errors import error_of
from agentserve.bridges.chat.openai.retries import COUNT, Retries, Try, key_for
from agentserve.bridges.chat.request import ChatRequest
from agentserve.bridges.chat.turns import Turn
from agentserve.core import media
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.tasks.record import Change
from agentserve.transports.http.replies import refusal_headers, respond
from agentserve.transports.http.requests import HttpRequest


def encode(model: BaseModel) -> bytes:
    return model.model_dump_json(exclude_unset=True, by_alias=True).encode()


def as_text(value: Any) -> str:
    """A tool's arguments or its result, which these APIs carry in a string."""
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


def _is_turned_away(problem: Problem) -> bool:
    return problem.status == 429 or problem.extensions.get("started") is False


class OpenAiRequest(ChatRequest):
    running: Turn | None = None  # the turn that it has begun or answered
    repeatable = False  # the same request again would get the same turn
    cut_off = False  # from a stored turn that goes on, as by a shutdown

    def __init__(self, http: HttpRequest, dispatcher: Dispatcher, retries: Retries) -> None:
        super().__init__(http, dispatcher, "openai")
        self._retries = retries
        self._arrived = retries.clock.now()
        self._try: Try | None = None

    def expect_retries(self, body: Mapping[str, Any], names_conversation: bool) -> None:
        """Call straight after `admit`. A key of the caller's own says more than an SDK's count, and replaces it."""
        if self._own.fingerprint is not None:
            self.repeatable = True
        elif COUNT in self._own.meta:
            self.take_fingerprint(body)
            is_first = self._own.meta[COUNT] == "0"
            self._try = Try(key_for(self._own), is_first, self._arrived, names_conversation)
            self.repeatable = self._try.is_identified

    async def answer(self, body: bytes) -> None:
        await respond(self.http, 200, self._headers({"cache-control": "no-store"}), body)

    async def fail(self, problem: Problem) -> None:
        """The SDKs retry a 408, 409, 429 or 5xx with no idempotency key, which would run the agent again."""
        self.refusal(problem)
        headers = refusal_headers(problem)
        started = self.running is not None and self.running.started
        if not started and _is_turned_away(problem):
            if self._try is not None and self._try.is_first:
                await self._retries.forget(self._try)
        elif self.http.scope["method"] == "POST" and not (self.cut_off and self.repeatable):
            headers["x-should-retry"] = "false"
        body = jsontext.dumps({"error": error_of(problem)})
        await respond(self.http, problem.status, self._headers(headers), body)

    async def _storing(self, change: Change) -> None:
        if self._try is not None:
            await self._retries.record(self._try, change)

    def _headers(self, more: dict[str, str]) -> dict[str, str]:
        return {**self.headers, **more, "content-type": media.JSON}
