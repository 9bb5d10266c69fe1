"""The agent that is called.

agentserve run examples/two_servers/editor.py --port 8444
"""

from collections.abc import AsyncIterator

from agentserve import Agent, Context

agent = Agent("editor", version="1.0.0", description="Tidies prose.")


@agent.skill(read_only=True)
async def polish(text: str) -> str:
    """Collapse spaces, and begin and end the text as a sentence."""
    words = " ".join(text.split())
    return words[:1].upper() + words[1:].rstrip(".") + "."


@agent.skill(read_only=True)
async def remarks(text: str, ctx: Context) -> AsyncIterator[str]:
    """Yield a remark for each long word."""
    for word in text.rstrip(".").split():
        if len(word) > 9:
            yield f"{word!r} is long (session {ctx.session_id})"
