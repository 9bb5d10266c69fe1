"""OPENAI_API_KEY=... agentserve run examples/with_pydantic_ai.py"""

import os

from pydantic_ai import Agent

agent = Agent(os.environ.get("MODEL", "openai:gpt-6.1-terra"), instructions="You help with orders.")


@agent.tool_plain
def order_status(order: str) -> str:
    """Say where an order is."""
    return f"{order} left the warehouse today."
