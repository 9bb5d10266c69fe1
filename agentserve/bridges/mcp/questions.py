"""Answers `ctx.ask` by asking the client, in the way of either revision."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agentserve.bridges.mcp.exchange import Exchange, Message
from agentserve.bridges.mcp.inquiries import MOST_ASKINGS, Inquiry
from agentserve.core import jsontext
from agentserve.core.ports import Question
from agentserve.core.problems import Problem

T = TypeVar("T")

# Takes a key and a request for the client, and returns the client's response.
Put = Callable[[str, Message], Awaitable[Message]]


class Asker:
    """A call's `Respondent`. By default it sends requests of its own, as revisions before 2026-07-28 do."""

    def __init__(self, exchange: Exchange, max_depth: int, patience: float, put: Put | None = None) -> None:
        self._exchange = exchange
        self._max_depth = max_depth
        self._patience = patience
        self._put = put or self._send_request

    async def ask(self, question: Question) -> Any:
        async def read(answer: Any) -> Any:
            return question.reader.read(jsontext.dumps(answer), "The answer", self._max_depth)

        return await self.settle(Inquiry(question.text, question.reader.schema), read, question.timeout)

    async def settle(
        self, inquiry: Inquiry, accept: Callable[[Any], Awaitable[T]], timeout: float | None = None
    ) -> T:
        """Ask until `accept` takes an answer, telling the user what was wrong with the last one."""
        if not self._exchange.offers(inquiry.capability):
            raise inquiry.unanswerable()
        seconds = min(timeout or self._patience, self._patience)
        refusal: Problem | None = None
        try:
            async with asyncio.timeout(seconds):
                for _ in range(MOST_ASKINGS):
                    answer = inquiry.answer(await self._put(inquiry.key, inquiry.request(refusal)))
                    try:
                        return await accept(answer)
                    except Problem as problem:
                        if problem.status != 400:
                            raise
                        refusal = problem
        except TimeoutError:
            raise Problem.of("timeout", f"The question got no answer within {seconds:g} s.") from None
        assert refusal is not None
        raise refusal

    def _send_request(self, key: str, request: Message) -> Awaitable[Message]:
        return self._exchange.send_raw_request(request["method"], request["params"])
