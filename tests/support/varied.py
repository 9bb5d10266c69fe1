"""An agent with every kind of type and call, for the documents that are generated from signatures."""

import enum
from collections.abc import AsyncIterator
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, create_model

from agentserve import Agent, Context, Problem


class Tone(enum.Enum):
    FORMAL = "formal"
    VERY_CASUAL = "very casual"


class Node(BaseModel):
    """A tree."""

    name: str
    children: list["Node"] = []
    parent: "Node | None" = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    known: int = 0


class Record(BaseModel):
    count: int = 7
    ratio: float = 0.5
    on: bool = True
    text: str = "default"
    blob: bytes = b""
    tone: Tone = Tone.FORMAL
    limit: int | None = 10
    note: str | None = None
    tags: list[str] = ["new"]
    maybe: list[int] | None = None
    grid: list[list[int]] = []
    gaps: list[int | None] = []
    scores: dict[str, float] = {}
    groups: dict[str, list[Tone]] = {}
    trees: dict[str, Node] = {}
    tree: Node | None = None
    loose: Loose | None = None
    anything: Any = None
    either: int | str = 0
    pair: tuple[int, str] | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None = None
    unsigned: Annotated[int, Field(ge=0, lt=2**64)] = 0
    huge: Annotated[int, Field(ge=0, lt=2**200)] = 0
    when: datetime | None = None
    day: date | None = None
    key: UUID | None = None


# Other models of the same names, one of which differs only in the model inside it.
OtherNode = create_model("Node", weight=(int, ...))
Box = create_model("Box", node=(Node, ...))
OtherBox = create_model("Box", node=(OtherNode, ...))


def varied_agent(**options):
    agent = Agent("varied", **({"version": "1.2.0"} | options))

    @agent.skill(read_only=True, examples=[{"a": 1}], tags=["sums"])
    async def add(a: int, b: int = 10) -> int:
        """Add two numbers.

        Args:
            a: The first.
        """
        return a + b

    @agent.skill
    async def echo(record: Record) -> Record:
        return record

    @agent.skill(read_only=True)
    async def find(
        query: str,
        tags: list[str] | None = None,
        near: Node | None = None,
        mode: Literal["any", "all"] = "any",
    ) -> list[Node] | None:
        return None if tags is None else [Node(name=tag) for tag in tags]

    @agent.skill
    async def price(amount: Decimal) -> Decimal:
        return amount

    @agent.skill
    async def unbox(box: Box) -> str:
        return box.node.name

    @agent.skill
    async def weigh(box: OtherBox) -> int:
        return box.node.weight

    @agent.skill(status="deprecated")
    def ping() -> None: ...

    @agent.skill(destructive=True)
    async def wipe(**options: int) -> dict[str, int]:
        return options

    @agent.skill
    async def count(to: Annotated[int, Field(le=50)], fail: bool = False) -> AsyncIterator[int]:
        for number in range(to):
            yield number
        if fail:
            raise Problem(409, "It broke.", code="broke")

    @agent.skill
    async def total(numbers: AsyncIterator[int], start: int = 0) -> int:
        return start + sum([number async for number in numbers])

    @agent.skill
    async def shout(lines: AsyncIterator[str], suffix: str = "") -> AsyncIterator[str]:
        async for line in lines:
            yield line.upper() + suffix

    @agent.skill(content_types={"accepts": ["application/octet-stream"], "produces": ["image/png"]})
    async def flip(image: bytes, times: Annotated[int, Field(ge=0, le=3)] = 1) -> bytes:
        return image[::-1] * times

    @agent.skill(task=True)
    async def review(text: str, ctx: Context) -> Node:
        await ctx.progress(1, 2, "begun")
        return Node(name=(await ctx.ask("Which tone?", Tone)).value if text == "ask me" else text)

    return agent
