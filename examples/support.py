"""A chat with a tool and an approval: `agentserve dev examples/support.py`, then see docs/chat.md."""

import re
from collections.abc import AsyncIterator

from agentserve import Agent, Context, Conversation, Message
from agentserve.messages import Part, ToolCall, ToolResult

agent = Agent("support", description="Looks up orders and refunds them.")

PRICES = {"7": 1250, "8": 400}  # in cents


async def pay_back(order: str) -> dict[str, int]:
    return {"refunded": PRICES[order]}


@agent.skill(task=True, resume=True)
async def chat(message: Message, talk: Conversation, ctx: Context) -> AsyncIterator[str | Part]:
    """Rules stand in for a model here. Try "Where is order 7?", then "Refund it"."""
    if named := re.search(r"\d+", message.text):
        talk.state["order"] = named[0]
    if (order := talk.state.get("order")) not in PRICES:
        yield f"Which order? I know {' and '.join(PRICES)}."
    elif "refund" not in message.text.lower():
        yield (call := ToolCall(name="find_order", arguments={"order": order}))
        yield ToolResult(call=call.id, value={"status": "shipped", "cents": PRICES[order]})
        yield f"Order {order} has shipped."
    else:
        yield (call := ToolCall(name="refund", arguments={"order": order}))
        if await ctx.approval(f"Refund order {order}?", tool_call=call):
            yield ToolResult(call=call.id, value=await ctx.step("pay back", pay_back, order))
            yield "The money is on its way."
        else:
            yield ToolResult(call=call.id, status="denied")
            yield "I have left it as it is."
