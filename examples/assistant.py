"""A Pydantic AI agent, with its tokens streamed to the caller. It needs the `pydantic-ai-slim` package.

agentserve run examples/assistant.py                        # an offline test model
MODEL=PROVIDER:NAME agentserve run examples/assistant.py    # any model that Pydantic AI knows
"""

import os
from collections.abc import AsyncIterator

import pydantic_ai
from pydantic_ai.models.test import TestModel

from agentserve import skill

offline = TestModel(custom_output_text="No model is set, so this is a stand-in. Set MODEL to use a real one.")
assistant = pydantic_ai.Agent(os.environ.get("MODEL") or offline, instructions="Answer in a few sentences.")


@skill
async def chat(prompt: str) -> AsyncIterator[str]:
    """Answer a prompt, a few words at a time. A caller that leaves stops the model too."""
    async with assistant.run_stream(prompt) as run:
        async for text in run.stream_text(delta=True, debounce_by=None):
            yield text
