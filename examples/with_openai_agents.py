"""OPENAI_API_KEY=... agentserve run examples/with_openai_agents.py"""

import os

from agents import Agent, function_tool


@function_tool
def order_status(order: str) -> str:
    """Say where an order is."""
    return f"{order} left the warehouse today."


model = os.environ.get("MODEL", "gpt-6.1-terra")
agent = Agent("orders", model=model, tools=[order_status], instructions="You help with orders.")
