"""Skills as users write them in a module with postponed annotations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, Field

from agentserve import Context, skill
from tests.core.definition.decorators import counted, passed_through

if TYPE_CHECKING:
    from decimal import Decimal

Colour = Literal["red", "green"]


class Node(BaseModel):
    name: str
    children: list[Node] = []


async def paint(colour: Colour, ctx: Context) -> Colour:
    return colour


@counted
async def wrapped(colour: Colour) -> Node:
    return Node(name=colour, children=[Node(name="leaf")])


@passed_through
async def plainly_wrapped(colour: Colour) -> str:
    return colour


def documented(query: str, limit: Annotated[int, Field(description="From the field.", ge=1)] = 10) -> None:
    """Find passages.

    Args:
        query: What to look for.
        limit: From the docstring.
    """


def unresolvable(price: Decimal) -> None: ...


class Greeter:
    @skill
    def greet(self, name: Annotated[str, "Who to greet."]) -> str:
        return f"Hello, {name}!"

    @skill(id="make")
    @classmethod
    def build(cls) -> str:
        return cls.__name__

    @staticmethod
    @skill
    def version() -> int:
        return 1

    @property
    def expensive(self):
        raise AssertionError("looking for skills must not run a property")
