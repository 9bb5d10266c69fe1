"""Messages that no scripted model gives: damaged ones, and a provider's oddities."""

import pytest
from langchain_core.messages import AIMessage

from agentserve import Message
from agentserve.adapters.langgraph.messages import parts_of, to_native
from agentserve.adapters.openai_agents.messages import items_of
from agentserve.adapters.pydantic_ai.messages import history_of
from agentserve.adapters.shared import NO_RESULT
from agentserve.messages import Text, ToolCall, ToolResult

DAMAGED = [
    1,
    "a",
    [1],
    [{"parts": [1]}],
    [{"type": "function_call", "call_id": []}],
    {"type": "mcp_approval_response", "content": None},
    {"tool_calls": [1], "status": "odd"},
]


def reply(**metadata):
    parts = [
        ToolCall(id="c", name="f", arguments={"a": 1}, metadata=metadata),
        ToolResult(call="c", value="done", metadata=metadata),
        Text(text="So.", metadata=metadata),
    ]
    return [Message(id="m", role="assistant", parts=parts)]


def pydantic_ai_parts(history):
    parts = (part for message in history_of(history) for part in message.parts)
    return [(part.part_kind, getattr(part, "content", None)) for part in parts]


@pytest.mark.parametrize(
    ("translate", "key"),
    [
        (pydantic_ai_parts, "pydantic_ai"),
        (to_native, "langchain"),
        (items_of, "openai_agents.response.0"),
        (items_of, "openai_agents.output"),
    ],
)
def test_a_reply_whose_metadata_cannot_be_read_is_given_as_its_parts(translate, key):
    plain = translate(reply())
    assert len(plain) == 3
    for damaged in DAMAGED:
        assert translate(reply(**{key: damaged})) == plain, damaged


def test_langchain_blocks_that_cannot_be_shown_still_go_back_to_the_model():
    content = [
        {"type": "text", "text": "Here."},
        {"type": "text"},
        {"type": "reasoning", "reasoning": {"a": 1}},
        {"type": "image", "base64": "Y", "mime_type": "image/png"},
    ]
    parts = parts_of(AIMessage(content), "p", None)
    assert [(part.type, part.text) for part in parts] == [("text", "Here.")]
    assert to_native([Message.of(*parts, role="assistant")]) == [AIMessage(content)]


def test_a_langchain_call_without_an_id_does_not_fail_later_turns():
    message = AIMessage("", tool_calls=[{"id": None, "name": "f", "args": {}}])
    said, result = to_native([Message.of(*parts_of(message, "p", None), role="assistant")])
    assert (said, result.content) == (message, NO_RESULT)
