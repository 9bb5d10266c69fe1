"""Steps' values keep their types."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel, SecretStr

from agentserve.tasks.workflow.arguments import digest
from agentserve.tasks.workflow.snapshots import freeze, thaw

T = TypeVar("T")


class Tone(enum.StrEnum):
    DRY = "dry"


class Page(BaseModel, Generic[T]):
    items: list[T] = Field(alias="Items")


@dataclass(frozen=True, slots=True)
class Hit:
    tone: Tone
    tags: list[str] = field(default_factory=list)


class Pair(NamedTuple):
    left: int
    right: Hit


@pytest.mark.parametrize(
    "value",
    [
        Page[Hit](Items=[Hit(Tone.DRY)]),
        RootModel[list[int]]([1]),
        Pair(2**70, Hit(Tone.DRY, ["a"])),
        {1: {Decimal("1E-9")}, (2, 3): [uuid4(), Path("a"), timedelta(1), datetime(2026, 1, 1, tzinfo=UTC)]},
        Counter("aab"),
        SecretStr("hush"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value):
    back = thaw(freeze(value))
    assert back == value and type(back) is type(value)


@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner),
        max_leaves=8,
    )
)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(thaw(freeze(value))) == repr(value)


def test_a_type_that_has_changed_is_noticed():
    frozen = freeze(Hit(Tone.DRY))
    assert thaw(frozen.replace(b'"tags"', b'"dropped"')) == Hit(Tone.DRY)
    with pytest.raises(TypeError, match="needs the field 'tone'"):
        thaw(frozen.replace(b'"tone"', b'"mood"'))
    with pytest.raises(LookupError, match="Miss"):
        thaw(frozen.replace(b'"Hit"', b'"Miss"'))


def test_arguments_are_compared_as_data():
    assert digest([{"a": 1, "b": {8, 0}}, object()]) == digest([{"b": {0, 8}, "a": 1}, object()])
    assert (
        len({digest(value) for value in (1, "1", [1], Hit(Tone.DRY), Hit(Tone.DRY, ["a"]), Path("a"))}) == 6
    )
