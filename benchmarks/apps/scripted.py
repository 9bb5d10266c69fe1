"""A pydantic-ai agent whose model calls two tools, one after the other, and then answers with what they said."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

QUESTION = "Where is my order, and when will it come?"
ANSWER = "Order 7 has been shipped as parcel P7, and it should be with you on Friday. Is there anything else?"
CALLS = [("find_order", {"number": 7}), ("track_parcel", {"parcel": "P7"})]


async def find_order(number: int) -> dict[str, str]:
    """Look an order up."""
    return {"status": "shipped", "parcel": f"P{number}"}


async def track_parcel(parcel: str) -> dict[str, str]:
    """Say when a parcel will come."""
    return {"parcel": parcel, "due": "Friday"}


def _next_part(messages: list[ModelMessage]) -> ToolCallPart | TextPart:
    parts = [part for message in messages for part in message.parts]
    results: list[Any] = [part.content for part in parts if isinstance(part, ToolReturnPart)]
    if len(results) < len(CALLS):
        name, arguments = CALLS[len(results)]
        return ToolCallPart(name, json.dumps(arguments), f"call-{len(results)}")
    order, parcel = results
    return TextPart(
        f"Order 7 has been {order['status']} as parcel {order['parcel']}, "
        f"and it should be with you on {parcel['due']}. Is there anything else?"
    )


async def _whole(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    return ModelResponse([_next_part(messages)])


async def _streamed(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    if isinstance(part := _next_part(messages), ToolCallPart):
        yield {0: DeltaToolCall(part.tool_name, part.args_as_json_str(), tool_call_id=part.tool_call_id)}
        return
    for number, word in enumerate(part.content.split()):
        await asyncio.sleep(0)
        yield f" {word}" if number else word


def scripted(
    name: str, tools: Sequence[Callable[..., Any]] = (find_order, track_parcel), **options: Any
) -> Agent:
    model = FunctionModel(_whole, stream_function=_streamed)
    return Agent(model, name=name, instructions="Help with orders.", tools=tools, **options)
