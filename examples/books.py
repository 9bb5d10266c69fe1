"""Something to call: a plain skill, a stream, a task and a file. The pages on calling agents use it."""

from collections.abc import AsyncIterator
from typing import Literal

from pydantic import BaseModel

from agentserve import Agent, Blob, Context

agent = Agent("books", version="1.0.0", description="Finds, reads and reviews books.")


class Book(BaseModel):
    title: str
    year: int


SHELF = [Book(title="Emma", year=1815), Book(title="Persuasion", year=1817)]


@agent.skill(read_only=True)
async def search(query: str, limit: int = 10) -> list[Book]:
    """Find books by a part of their title."""
    return [book for book in SHELF if query.lower() in book.title.lower()][:limit]


@agent.skill(read_only=True)
async def read(title: str) -> AsyncIterator[str]:
    """Send a book, a chapter at a time."""
    for number in (1, 2):
        yield f"{title}, chapter {number}"


@agent.skill(task=True, resume=True)
async def review(title: str, ctx: Context) -> str:
    """Write a review, in the tone that the caller chooses."""
    tone = await ctx.ask("Which tone?", Literal["formal", "casual"])
    return f"{title} is {'admirable' if tone == 'formal' else 'great'}."


@agent.skill
async def shout(source: Blob, ctx: Context) -> Blob:
    """Put a text file in capitals."""
    return await ctx.files.put((piece.upper() async for piece in source), name="loud.txt")
