"""`typing.TypedDict`, which Pydantic alone refuses on Python 3.11, with every annotation postponed."""

from __future__ import annotations

import json
import sqlite3
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated, Generic, NotRequired, Required, TypedDict, TypeVar, Unpack

import pytest
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, with_config
from typing_extensions import TypeAliasType

from agentserve import Agent, Context, Depends, Problem, skill
from agentserve.core.definition.signatures import Signature
from agentserve.core.problems import DefinitionError
from agentserve.core.values.decoder import ValueDecoder
from agentserve.core.values.encoder import ValueEncoder
from agentserve.testing import TestClient

if TYPE_CHECKING:
    import decimal
    from decimal import Decimal

T = TypeVar("T")
DAY, TEXT = date(2020, 1, 2), "2020-01-02"


class Row(TypedDict):
    """One day."""

    on: date


class Patch(TypedDict, total=False):
    id: Annotated[Required[int], Field(gt=0)]
    note: str


class Both(Row, Patch):
    more: NotRequired[bytes]


class Box(TypedDict, Generic[T]):
    item: T


class Tree(TypedDict):
    row: Row
    children: list[Tree]


@with_config(ConfigDict(extra="allow"))
class Open(TypedDict):
    on: date


@dataclass
class Holder:
    row: Row


Rows = TypeAliasType("Rows", list[Row])
Odd = TypedDict("Odd", {"from": date})


@pytest.mark.parametrize(
    ("annotation", "sent", "value"),
    [
        (Row, {"on": TEXT}, {"on": DAY}),
        (dict[str, tuple[Row | None, int | Row]], {"a": [None, {"on": TEXT}]}, {"a": (None, {"on": DAY})}),
        (Patch, {"id": 1}, {"id": 1}),
        (Both, {"id": 1, "on": TEXT, "more": "/w=="}, {"id": 1, "on": DAY, "more": b"\xff"}),
        (
            tuple[Box[Row], Box[int]],
            [{"item": {"on": TEXT}}, {"item": 1}],
            ({"item": {"on": DAY}}, {"item": 1}),
        ),
        (
            Tree,
            {"row": {"on": TEXT}, "children": [{"row": {"on": TEXT}, "children": []}]},
            {"row": {"on": DAY}, "children": [{"row": {"on": DAY}, "children": []}]},
        ),
        (Open, {"on": TEXT, "x": 1}, {"on": DAY, "x": 1}),
        (Holder, {"row": {"on": TEXT}}, Holder({"on": DAY})),
        (Rows, [{"on": TEXT}], [{"on": DAY}]),
        (Odd, {"from": TEXT}, {"from": DAY}),
    ],
)
def test_it_is_read_and_written(annotation, sent, value):
    assert ValueDecoder(annotation).read(json.dumps(sent).encode(), "It") == value
    assert json.loads(ValueEncoder(annotation).write(value)) == sent


def test_its_schema_has_its_name_its_docstring_and_the_required_keys():
    assert ValueDecoder(Both).schema["required"] == ["on", "id"]
    schema = ValueDecoder(Row).schema
    assert (schema["title"], schema["description"]) == ("Row", "One day.")


def test_pydantic_is_left_as_it_was():
    ValueDecoder(Row)
    if sys.version_info < (3, 12):
        with pytest.raises(PydanticUserError, match="typing_extensions"):
            TypeAdapter(Row)


async def pointers(call):
    with pytest.raises(Problem) as raised:
        await call
    return sorted(error["pointer"] for error in raised.value.errors)


async def test_it_is_a_parameter_a_result_a_chunk_an_item_and_an_answer():
    def later(row: Row) -> Row:
        return {"on": row["on"].replace(year=2021)}

    async def relay(rows: AsyncIterator[Row]) -> AsyncIterator[Row]:
        async for row in rows:
            yield later(row)

    @skill(task=True)
    async def ask(ctx: Context) -> Row:
        return later(await ctx.ask("When?", Row))

    async with TestClient(Agent("app", skills=[later, relay, ask]), answers=[{"on": TEXT}]) as client:
        assert await client.call("later", {"row": {"on": TEXT}}, returns=Row) == {"on": date(2021, 1, 2)}
        assert [row async for row in client.stream("relay", inputs=[{"on": TEXT}])] == [{"on": "2021-01-02"}]
        assert await client.call("ask") == {"on": "2021-01-02"}
        assert await pointers(client.call("later", {"row": {"x": 1}})) == ["/row/on", "/row/x"]


async def test_unpacked_keys_are_parameters():
    def change(first: int = 0, **keys: Unpack[Both]) -> str:
        return repr(keys)

    def boxed(**keys: Unpack[Box[date]]) -> int:
        return keys["item"].year

    assert Signature(change, {}).parameters.schema["required"] == ["on", "id"]
    async with TestClient(Agent("app", skills=[change, boxed])) as client:
        assert await client.call("change", {"id": "1", "on": TEXT}) == repr({"on": DAY, "id": 1})
        assert await client.call("boxed", {"item": TEXT}) == 2020
        assert await pointers(client.call("change", {"id": 0, "x": 1})) == ["/id", "/on", "/x"]


def price() -> Iterator[Decimal]:
    yield 5


Price = Annotated["Decimal", Depends(price)]


def doubled(one: Annotated[decimal.Decimal, Depends(price)]) -> Decimal:
    return one * 2


async def test_the_type_of_a_dependency_may_be_imported_only_for_type_checkers():
    def total(
        a: Price,
        b: Annotated[list[Decimal] | None, Depends(doubled)],
        c: Annotated[Decimal, Depends(price)] | None = None,
        d: Decimal = Depends(price),  # noqa: B008
    ) -> int:
        return a + b + c + d

    async with TestClient(Agent("app", skills=[total])) as client:
        assert await client.call("total") == 25


class Link(TypedDict):
    db: sqlite3.Connection


@dataclass
class Job:
    links: list[Link]


class Hooked(BaseModel):
    hook: Callable[[], int]


class Priced(TypedDict):
    price: Decimal


@pytest.mark.parametrize(
    ("annotation", "words"),
    [
        (Job | None, ["sqlite3.Connection has no JSON form, at Job.links > Link.db)", "Depends"]),
        (list[Hooked], ["Callable has no JSON form, at Hooked.hook)"]),
        (Priced, ["'Decimal' is not defined", "TYPE_CHECKING"]),
    ],
)
def test_a_refusal_names_the_field_and_its_type(annotation, words):
    def run(given): ...

    run.__annotations__["given"] = annotation
    with pytest.raises(DefinitionError) as raised:
        Signature(run, {})
    assert all(word in str(raised.value) for word in ["parameter 'given'", *words]), raised.value
