"""A skill's question as a request to the client, and the client's response as its answer."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from agentserve.bridges.mcp.answers import MARK
from agentserve.bridges.mcp.forms import ONLY_FIELD, Form
from agentserve.core.problems import Problem
from agentserve.core.schemas import Schema

# How often one question is put before an answer that does not fit ends it.
MOST_ASKINGS = 3
DECLINED = "declined"

_MOST_TOKENS = 4096
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")


class Inquiry:
    def __init__(self, text: str, schema: Schema) -> None:
        self._text = text
        self._schema = schema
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
        form = {"message": message, "requestedSchema": Form(self._schema).schema}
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
        if response.get("action") != "accept":
            verb = "declined" if response.get("action") == "decline" else "dismissed"
            raise Problem(409, f"The user {verb} the question: {self._text}", code=DECLINED)
        return Form(self._schema).read(content if isinstance(content, dict) else {})

    def unanswerable(self) -> Problem:
        return Problem.of(
            "input-required",
            f"The tool has a question, and this client does not offer {self.capability}: {self._text}",
            question={"text": self._text, "schema": self._schema},
            capability=self.capability,
        )
