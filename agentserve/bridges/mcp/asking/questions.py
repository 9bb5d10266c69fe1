"""Answers `ctx.ask` by asking the client, in the way of either revision."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from agentserve.bridges.mcp.asking.answers import MARK
from agentserve.bridges.mcp.asking.forms import ONLY_FIELD, Form
from agentserve.bridges.mcp.request import McpRequest, Message
from agentserve.bridges.waiting import is_approval
from agentserve.core.ports import PendingQuestion
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.schemas import Schema

T = TypeVar("T")

# Takes a key and a request for the client, and returns the client's response.
Put = Callable[[str, Message], Awaitable[Message]]
# How often one question is put before an answer that does not fit ends it.
MOST_ASKINGS = 3
DECLINED = "declined"

_MOST_TOKENS = 4096
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
# A form has no field that is a boolean or an object, so an approval is asked for as the object.
_APPROVAL_FORM: Schema = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean", "title": "Approve"},
        "note": {"type": "string", "title": "Note"},
    },
    "required": ["approved"],
}


class Inquiry:
    def __init__(self, text: str, schema: Schema) -> None:
        self._text = text
        self._schema = schema
        self._approval = is_approval(schema)
        self.capability: str = schema.get(MARK, "elicitation")
        # Clients may show the key of a request, so it is named after the answer's type.
        self.key = _WORD_START.sub("_", schema.get("title", ONLY_FIELD)).lower()

    def request(self, refusal: Problem | None = None) -> dict[str, Any]:
        """`refusal` is what was wrong with the last answer."""
        if self.capability == "roots":
            return {"method": "roots/list", "params": {}}
        if self.capability == "sampling":
            messages = [{"role": "user", "content": {"type": "text", "text": self._text}}]
            params = {"messages": messages, "maxTokens": _MOST_TOKENS}
            return {"method": "sampling/createMessage", "params": params}
        message = self._text if refusal is None else f"{self._text}\n\n{refusal.detail}"
        form = {"message": message, "requestedSchema": self._form().schema}
        return {"method": "elicitation/create", "params": form}

    def answer(self, response: Mapping[str, Any]) -> Any:
        """The value to check against the answer's type. Raises `declined` if the user gave none."""
        content = response.get("content")
        if self.capability == "roots":
            return {"roots": response.get("roots")}
        if self.capability == "sampling":
            blocks = content if isinstance(content, list) else [content]
            texts = [str(one["text"]) for one in blocks if isinstance(one, dict) and "text" in one]
            return {"text": "".join(texts) if texts else None, "model": response.get("model")}
        if self._approval and response.get("action") == "decline":
            return False
        if response.get("action") != "accept":
            verb = "declined" if response.get("action") == "decline" else "dismissed"
            raise Problem(409, f"The user {verb} the question: {self._text}", code=DECLINED)
        return self._form().read(content if isinstance(content, dict) else {})

    def _form(self) -> Form:
        return Form(_APPROVAL_FORM if self._approval else self._schema)

    def unanswerable(self) -> Problem:
        return Problem.of(
            "input-required",
            f"The tool has a question, and this client does not offer {self.capability}: {self._text}",
            question={"text": self._text, "schema": self._schema},
            capability=self.capability,
        )


class Asker:
    """A call's `Respondent`. By default it sends requests of its own, as revisions before 2026-07-28 do."""

    def __init__(self, exchange: McpRequest, max_depth: int, patience: float, put: Put | None = None) -> None:
        self._exchange = exchange
        self._max_depth = max_depth
        self._patience = patience
        self._put = put or self._send_request

    async def ask(self, question: PendingQuestion) -> Any:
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
