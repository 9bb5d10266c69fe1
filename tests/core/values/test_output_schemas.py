"""Whatever a type does to a value on its way out, what is written satisfies the published schema."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pytest
from pydantic import (
    AfterValidator,
    AwareDatetime,
    Base64Str,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    Secret,
    SecretBytes,
    SecretStr,
    SerializeAsAny,
    SkipValidation,
    StringConstraints,
    WrapSerializer,
    computed_field,
    create_model,
    model_serializer,
)

from agentserve.core.values.decoder import ValueDecoder
from agentserve.core.values.encoder import ValueEncoder

MASK = "**********"
LONG, SHORT = Field(min_length=12), Field(max_length=3)
KEPT = AfterValidator(lambda value: value)


class Pair(NamedTuple):
    first: int
    second: PositiveInt = 1


class Masked(BaseModel, frozen=True):
    shown: int
    hidden: int = Field(exclude=True)


class Closed(BaseModel, extra="forbid"):
    first: int


class Wider(Closed):
    second: int


class Varying(Closed, polymorphic_serialization=True):
    pass


class Varied(Varying):
    second: int


class Listed(BaseModel):
    first: int

    @model_serializer
    def _as_list(self):
        return [self.first]


class Sparse(BaseModel):
    count: int = Field(gt=0, exclude_if=lambda count: count == 0)


class Tree(BaseModel):
    model_config = ConfigDict(regex_engine="python-re")
    depth: int

    @computed_field
    def below(self) -> "Tree | None":
        return Tree(depth=self.depth - 1) if self.depth else None

    @computed_field
    def word(self) -> Annotated[str, Field(pattern="^(?!b)")]:
        return "a"


def bare(annotation, value):
    return ValueEncoder(annotation), value


def in_a_field(annotation, value):
    model = create_model("Holder", held=(annotation, ...), nothing=(None, None))
    return ValueEncoder(model), model.model_construct(held=value)


def computed(annotation, value):
    class Holder(BaseModel):
        @computed_field(return_type=annotation)
        def held(self):
            return value

    return ValueEncoder(Holder), Holder()


def from_a_serialiser(annotation, value):
    return ValueEncoder(Annotated[int, PlainSerializer(lambda _: value, annotation)]), 1


places = pytest.mark.parametrize("place", [bare, in_a_field, computed, from_a_serialiser])


@places
@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Annotated[SecretStr, LONG], SecretStr("x" * 12), MASK),
        (Annotated[SecretStr | None, SHORT], SecretStr("x"), MASK),
        (Annotated[SecretBytes, LONG], SecretBytes(b"x" * 12), MASK),
        (Secret[int], Secret[int](1), MASK),
        (set[Any], {b"a", "YQ=="}, ["YQ==", "YQ=="]),
        (set[SecretStr], {SecretStr("a"), SecretStr("b")}, [MASK, MASK]),
        (frozenset[Decimal | str], frozenset({Decimal(1), "1"}), ["1", "1"]),
        (set[Masked], {Masked(shown=1, hidden=1), Masked(shown=1, hidden=2)}, [{"shown": 1}] * 2),
        (Annotated[dict[Any, int], Field(min_length=2)], {1: 0, "1": 0}, {"1": 0}),
        (Annotated[Base64Str, SHORT], "abc", "YWJj"),
        (Annotated[bytes, KEPT, SHORT], b"abc", "YWJj"),
        (Annotated[bytes | str, SHORT], b"abc", "YWJj"),
        (Annotated[int, PlainSerializer(lambda number: f"{number}")], 1, "1"),
        (Annotated[int, WrapSerializer(lambda number, write: [write(number)])], 1, [1]),
        (Annotated[str, KEPT, LONG, PlainSerializer(lambda _: "", str)], "x" * 12, ""),
        (Listed, Listed(first=1), [1]),
        (SerializeAsAny[Closed], Wider(first=1, second=2), {"first": 1, "second": 2}),
        (Varying, Varied(first=1, second=2), {"first": 1, "second": 2}),
        (Sparse, Sparse.model_construct(count=0), {}),
        (Tree, Tree(depth=1), {"depth": 1, "word": "a", "below": {"depth": 0, "word": "a", "below": None}}),
        (Sequence[PositiveInt], (1,), [1]),
        (deque[PositiveInt], deque([1]), [1]),
        (Counter[str], Counter("a"), {"a": 1}),
        (defaultdict[str, int], defaultdict(int, a=1), {"a": 1}),
        (Pair, Pair(1), [1, 1]),
        (SkipValidation[Closed], Closed(first=1), {"first": 1}),
        (Annotated[Closed, PlainValidator(lambda value: value)], Closed(first=1), {"first": 1}),
        (Annotated[str, KEPT, Field(max_length=3, pattern="a")], "a", "a"),
        (AwareDatetime, datetime(2030, 1, 1, tzinfo=UTC), "2030-01-01T00:00:00Z"),
    ],
)
def test_the_schema_describes_what_is_written(place, annotation, value, expected):
    writer, result = place(annotation, value)
    written = json.loads(writer.write(result))
    assert (written["held"] if place in (in_a_field, computed) else written) == expected
    jsonschema.validate(written, writer.schema, format_checker=jsonschema.FormatChecker())


@places
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, None),
        (PositiveInt, -1),
        (SkipValidation[PositiveInt], -1),
        (Annotated[str, KEPT, SHORT], "long"),
        (Annotated[str, KEPT, Field(pattern="a")], "b"),
        (Sequence[int], [None]),
        (deque[PositiveInt], deque([-1])),
        (Pair, Pair(1, -1)),
        (dict[Literal["a"], int], {"b": 1}),
        (AwareDatetime, datetime(2030, 1, 1)),
        (Sparse, Sparse.model_construct(count=-1)),
    ],
)
def test_a_value_that_breaks_the_schema_is_not_written(place, annotation, value):
    writer, result = place(annotation, value)
    with pytest.raises(ValueError):
        writer.write(result)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Annotated[PositiveInt, AfterValidator(lambda number: -number)], 1),
        (Annotated[int, AfterValidator(lambda _: None)], 1),
        (Annotated[str, StringConstraints(to_upper=True, pattern="a")], "a"),
    ],
)
def test_nor_is_one_that_validation_has_changed_to_break_it(annotation, value):
    with pytest.raises(ValueError):
        ValueEncoder(annotation).write(value)


def test_promises_that_hold_are_still_published():
    assert ValueEncoder(set[str]).schema["uniqueItems"]
    assert ValueDecoder(set[Any]).schema["uniqueItems"]
    assert ValueDecoder(Annotated[SecretStr, LONG]).schema["minLength"] == 12
    assert ValueEncoder(SecretBytes).schema == {"type": "string", "format": "password"}
