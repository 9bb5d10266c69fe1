"""OPENAI_API_KEY=... agentserve run examples/with_langgraph.py"""

import os

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI


def order_status(order: str) -> str:
    """Say where an order is."""
    return f"{order} left the warehouse today."


# Without stream_usage, LangChain asks no server but OpenAI's own for the usage of a stream.
model = ChatOpenAI(model=os.environ.get("MODEL", "gpt-6.1-terra"), stream_usage=True)
agent = create_agent(model, tools=[order_status], system_prompt="You help with orders.")
