"""The agent that calls. Start the editor first, in the same folder, so that both have one development CA.

agentserve run examples/two_servers/writer.py --ca .agentserve/ca.pem --allow-networks 127.0.0.0/8
agentserve call agent://localhost:8443/writer topic=interoperability --meta baggage=session.id=7
"""

import os

from pydantic import BaseModel

from agentserve import Agent, Context

EDITOR = os.environ.get("EDITOR_URI", "agent://localhost:8444/editor")

agent = Agent("writer", version="1.0.0", description="Writes a line, and has it edited.")


class Article(BaseModel):
    text: str
    remarks: list[str]


@agent.skill(depends=[EDITOR])
async def write(topic: str, ctx: Context) -> Article:
    """Write about a topic."""
    text = await ctx.call(f"{EDITOR}/polish", {"text": f"much  can be said of {topic}"}, returns=str)
    await ctx.progress(1, 2, "polished")
    remarks = [remark async for remark in ctx.stream(f"{EDITOR}/remarks", {"text": text})]
    return Article(text=text, remarks=remarks)
