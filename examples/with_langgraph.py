"""OPENAI_API_KEY=... agentserve run examples/with_langgraph.py"""

import os

from langchain.agents import create_agent


def order_status(order: str) -> str:
    """Say where an order is."""
    return f"{order} left the warehouse today."


model = os.environ.get("MODEL", "openai:gpt-6.1-terra")
agent = create_agent(model, tools=[order_status], system_prompt="You help with orders.")
