"""Any answer type, to elicitation's flat form and back."""

import datetime
import enum
from typing import Annotated, Any, Literal

import pytest
from mcp_types import methods
from pydantic import BaseModel, Field

from agentserve import ModelReply, Root, Roots
from agentserve.bridges.mcp.asking.questions import Inquiry
from agentserve.core.values import jsontext
from agentserve.core.values.decoder import ValueDecoder


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Address(BaseModel):
    city: str


class Order(BaseModel):
    address: Address
    note: str | None
    level: Level = Level.LOW
    sizes: list[Literal[1, 2]] = [1]
    tags: list[str] = ["a"]


class Tree(BaseModel):
    children: list["Tree"] = []


@pytest.mark.parametrize(
    ("kind", "content", "answer"),
    [
        (str, {"answer": "5"}, "5"),
        (bool, {"answer": False}, False),
        (Annotated[float, Field(ge=0, description="d")], {"answer": 1.5}, 1.5),
        (int | None, {}, None),
        (datetime.date, {"answer": "2026-01-02"}, datetime.date(2026, 1, 2)),
        (Level, {"answer": "2"}, Level.HIGH),
        (Literal["1", 1], {"answer": "1"}, 1),
        (set[Literal["a", "b"]], {"answer": ["b"]}, {"b"}),
        (list[int], {"answer": "[1, 2]"}, [1, 2]),
        (dict[str, int], {"answer": '{"a": 1}'}, {"a": 1}),
        (int | str, {"answer": "plain words"}, "plain words"),
        (Any, {"answer": "null"}, None),
        (Tree, {"children": "[{}]"}, Tree(children=[Tree()])),
        (
            Order,
            {"address": '{"city": "Oslo"}', "sizes": ["2"], "level": "2", "stray": 1},
            Order(address=Address(city="Oslo"), note=None, sizes=[2], level=Level.HIGH),
        ),
    ],
)
def test_a_form_is_flat_and_gives_the_answer(kind, content, answer):
    reader = ValueDecoder(kind)
    inquiry = Inquiry("Well?", reader.schema)
    params = inquiry.request()["params"]
    methods.parse_server_request("elicitation/create", "2025-11-25", params)
    for field in params["requestedSchema"]["properties"].values():
        assert field["type"] in ("string", "number", "integer", "boolean") or "enum" in field["items"]
    assert (
        reader.read(jsontext.dumps(inquiry.answer({"action": "accept", "content": content})), "It") == answer
    )


def test_defaults_are_shown_as_they_must_be_entered():
    form = Inquiry("Well?", ValueDecoder(Order).schema).request()["params"]["requestedSchema"]
    assert form["required"] == ["address"]
    defaults = {name: field.get("default") for name, field in form["properties"].items()}
    assert defaults == {"address": None, "note": None, "level": "1", "sizes": ["1"], "tags": '["a"]'}


@pytest.mark.parametrize(
    ("method", "response", "answer"),
    [
        (
            "sampling/createMessage",
            {"content": {"text": "Hi"}, "model": "m"},
            ModelReply(text="Hi", model="m"),
        ),
        ("roots/list", {"roots": [{"uri": "file:///a"}]}, Roots(roots=[Root(uri="file:///a")])),
    ],
)
def test_some_answers_come_from_the_client_itself(method, response, answer):
    reader = ValueDecoder(type(answer))
    inquiry = Inquiry("Well?", reader.schema)
    assert inquiry.request()["method"] == method
    assert reader.read(jsontext.dumps(inquiry.answer(response)), "It") == answer
