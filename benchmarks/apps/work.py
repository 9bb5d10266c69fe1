"""The data that every server is sent."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from pydantic import BaseModel


class Line(BaseModel):
    sku: str
    title: str
    quantity: int
    price: float
    tags: list[str]


class Order(BaseModel):
    customer: str
    lines: list[Line]


def order(lines: int = 100) -> Order:
    """About 100 bytes a line."""
    return Order(
        customer="Ada Lovelace",
        lines=[
            Line(
                sku=f"SKU-{n:05}",
                title="A punched card, blank",
                quantity=n,
                price=n + 0.25,
                tags=["paper", "new"],
            )
            for n in range(lines)
        ],
    )


ISSUER, AUDIENCE = "https://auth.example.com", "bench"

TOKENS = 100


def reply_to(texts: Sequence[str]) -> list[str]:
    """It begins with their length, which shows that all of them arrived."""
    return [str(sum(map(len, texts))), *(f" word{number}" for number in range(1, TOKENS))]


async def tokens(texts: Sequence[str]) -> AsyncIterator[str]:
    """Like a model's, each comes in a later pass of the event loop."""
    for token in reply_to(texts):
        await asyncio.sleep(0)
        yield token
