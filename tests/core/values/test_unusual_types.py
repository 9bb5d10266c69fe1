"""Types and signatures that are legal but rare, and input that is small but costly."""

import enum
import functools
import json
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterable
from dataclasses import InitVar, dataclass, field
from typing import Annotated, Any, Generic, Literal, TypeVar

import jsonschema
import pytest
from pydantic import (
    AfterValidator,
    Base64Bytes,
    Base64Str,
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    field_serializer,
    model_validator,
)
from typing_extensions import TypeAliasType, TypedDict

from agentserve import Depends, Problem
from agentserve.core.definition.signatures import Signature
from agentserve.core.values.decoder import ValueDecoder
from agentserve.core.values.encoder import ValueEncoder

T = TypeVar("T")


class Level(enum.IntEnum):
    LOW = 1


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


class Stock(BaseModel):
    count: int = Field(ge=0)
    unit: Literal["kg"] = "kg"
    code: str = Field("a", max_length=2)


@dataclass(slots=True)
class Row:
    count: Annotated[int, Field(ge=0)]
    seed: InitVar[int] = 0
    tags: set[str] = field(default_factory=set)


class Shelf(TypedDict):
    rows: list[Row]


class Page(BaseModel, Generic[T]):
    items: list[T]


class Particular(BaseModel):
    model_config = ConfigDict(strict=True, use_enum_values=True, regex_engine="python-re", extra="allow")
    doubled: Annotated[int, AfterValidator(lambda number: number * 2)] = Field(alias="Doubled")
    level: Level
    word: str = Field("a", pattern="^(?!b)")
    unset: int = None
    hidden: int = Field(-1, ge=0, exclude=True)
    shown: int = Field(-1, ge=0)
    old: int = Field(1, deprecated=True)

    @field_serializer("shown")
    def _as_text(self, value) -> str:
        return str(value)

    @model_validator(mode="before")
    @classmethod
    def _unchanged(cls, given):
        return given


class Sum(BaseModel):
    op: Literal["+"]
    of: "Sum | Product | int"


class Product(BaseModel):
    op: Literal["*"]
    of: "Sum | Product | int"


Sum.model_rebuild()


def changed(**fields):
    return Stock(count=1).model_copy(update=fields)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Stock, changed(count=-1)),
        (Stock, changed(count=None)),
        (Stock, changed(unit="lb")),
        (Stock | None, changed(code="long")),
        (Stock, Stock.model_construct()),
        (Row, Row(None)),
        (Page[int], Page[int].model_construct(items=[None])),
        (Stock | Row, Row(-1)),
        (dict[str, Shelf], {"top": {"rows": [Row(-1)]}}),
        (Page[Stock], Page[Stock](items=[changed(count=-1)])),
        (RootModel[Row], RootModel[Row](Row(-1))),
    ],
)
def test_an_instance_that_breaks_the_published_schema_is_not_written(annotation, value):
    with pytest.raises(ValueError, match=r"^at /"):
        ValueEncoder(annotation).write(value)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (tuple[Row, ...], (Row(1, tags={"a"}),), [{"count": 1, "tags": ["a"]}]),
        (
            Particular,
            Particular(Doubled=1, level=Level.LOW, more=b"\xff"),
            {"Doubled": 2, "level": 1, "word": "a", "unset": None, "shown": "-1", "old": 1, "more": "/w=="},
        ),
        (Sum, Sum(op="+", of=Product(op="*", of=2)), {"op": "+", "of": {"op": "*", "of": 2}}),
        (dict[Level, int], {Level.LOW: 5}, {"1": 5}),
        (dict[Literal[1, 2], int], {1: 5}, {"1": 5}),
        (Rights, Rights.READ | Rights.WRITE, 3),
        (Base64Bytes, b"\xff", "/w=="),
        (list[Base64Str], ["a"], ["YQ=="]),
        (Any, {b"\xff": deque([b"\xff"]), "keys": {"a": 1}.keys()}, {"/w==": ["/w=="], "keys": ["a"]}),
    ],
)
def test_output_is_whole_and_fits_its_schema(annotation, value, expected):
    writer = ValueEncoder(annotation)
    assert json.loads(writer.write(value)) == expected
    jsonschema.validate(expected, writer.schema)


def refusal(annotation, text):
    with pytest.raises(Problem) as raised:
        ValueDecoder(annotation).read(text.encode(), "The input")
    return raised.value


def test_undeclared_members_and_iterables_are_checked_before_the_skill_runs():
    assert refusal(Particular, '{"Doubled": 1, "level": 1, "more": NaN}').errors[0]["pointer"] == "/more"
    assert refusal(Iterable[int], '[1, "x"]').errors[0]["pointer"] == "/1"


def test_a_long_input_is_refused_at_its_first_fault():
    assert len(refusal(list[int], json.dumps(["x"] * 3)).errors) == 3
    assert [error["pointer"] for error in refusal(list[int], json.dumps(["x"] * 100_000)).errors] == ["/0"]


def test_a_flood_of_unknown_parameters_is_not_listed():
    with pytest.raises(Problem, match="too many unknown"):
        Signature(lambda: None, {}).parameters.read(json.dumps(dict.fromkeys(range(30_000))).encode(), 128)


@pytest.mark.parametrize("annotation", [set[int], dict[int, None]])
def test_numbers_chosen_to_share_a_hash_are_refused(annotation):
    def text(step):
        numbers = range(0, 5000 * step, step)
        return json.dumps(list(numbers) if annotation == set[int] else dict.fromkeys(numbers))

    assert len(ValueDecoder(annotation).read(text(2**70).encode(), "The input")) == 5000
    assert "share one hash" in refusal(annotation, text(sys.hash_info.modulus)).detail


def test_a_recursive_union_cannot_hold_the_server():
    def nested(depth, leaf):
        return '{"op":"*","of":' * depth + leaf + "}" * depth

    assert ValueDecoder(Product).read(nested(3, "7").encode(), "The input").of.of.of == 7
    assert all(error["detail"] != "." for error in refusal(Product, nested(2, '"x"')).errors)
    assert "no discriminator" in refusal(Product, nested(100, '"x"')).detail


async def test_what_a_partial_has_bound_is_neither_published_nor_replaced(direct):
    def search(query: str, key: str, **more: str) -> str:
        return key

    call = await direct(functools.partial(search, key="secret"))
    assert list(call.skill.signature.parameters.schema["properties"]) == ["query"]
    assert await call(query="a", key="mine") == "secret"


async def test_marks_and_streams_are_seen_through_aliases_and_optionals(direct):
    database = Annotated[dict, Depends(lambda: {"real": True})]

    async def rows(
        first: TypeAliasType("Database", database), second: database | None = None
    ) -> TypeAliasType("Rows", AsyncIterator[bool]):
        yield first["real"] and second["real"]

    signature = Signature(rows, {})
    assert signature.parameters.schema["properties"] == {}
    assert (list(signature.needs.providers), signature.output.schema) == (
        ["first", "second"],
        {"type": "boolean"},
    )


async def test_a_function_that_returns_an_awaitable(direct):
    async def double(number):
        return number * 2

    def later(number: int) -> Awaitable[int]:
        return double(number)

    assert await (await direct(later))(number=2) == 4
