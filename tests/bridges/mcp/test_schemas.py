"""Tools' schemas as hosts get them, and the nulls that strict hosts send."""

import json
from collections.abc import AsyncIterator
from enum import Enum
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from jsonschema import Draft202012Validator
from mcp_types import ElicitResult
from pydantic import BaseModel, Field, create_model

from agentserve import Agent, Context
from agentserve.bridges.mcp.asking.forms import Form
from agentserve.bridges.mcp.schemas import for_hosts, prefixed
from tests.support.mcp_clients import NEW, OLD, official
from tests.support.wires.http import http_client


class Colour(Enum):
    """A colour."""

    RED = "red"
    BLUE = "blue"


class Page(BaseModel):
    size: int = 10
    after: str | None = "start"
    tags: list[str] = Field(default_factory=list, alias="items")


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    lives: int | None = 1


class Tree(BaseModel):
    colour: Colour = Colour.RED
    children: list["Tree"] = []


class Span(NamedTuple):
    page: Page
    label: str = ""


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
FILLED = {"size": 10, "after": "start", "items": []}


@pytest.fixture
def agent():
    agent = Agent("shop")

    @agent.skill
    def paint(
        page: Page,
        pet: Pet,
        at: tuple[float, float],
        span: Span,
        anything: list,
        colour: Annotated[Colour, Field(description="Of the wall.")] = Colour.RED,
    ) -> tuple[Pet, Colour]:
        return pet, colour

    @agent.skill
    def grow(tree: Tree) -> Tree:
        return tree

    @agent.skill
    async def pages(given: AsyncIterator[Page]) -> AsyncIterator[Page]:
        async for page in given:
            yield page

    @agent.skill
    def find(q: str, limit: int = 10, after: str | None = "start", loose: Any = 1) -> list:
        return [q, limit, after, loose]

    @agent.skill(task=True)
    def nested(
        pets: list[Pet] = (),
        by_name: dict[str, Page | None] | None = None,
        span: Span | None = None,
        either: dict[str, Any] | Page | None = None,
    ) -> list:
        return [pets, by_name, span, either]

    @agent.skill
    async def confirm(ctx: Context, limit: int = 10) -> list:
        return [limit, await ctx.ask("Which page?", Page)]

    return agent


async def result(client, name, **arguments):
    reply = await client.call_tool(name, arguments)
    assert not reply.is_error, reply.content
    return reply.structured_content.get("result", reply.structured_content)


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_definitions_are_in_place_unless_recursive(serve, agent, revision):
    async with official(await serve(agent, mcp=True), revision) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        for name in ("paint", "pages"):
            assert "$" not in json.dumps([tools[name].input_schema, tools[name].output_schema])
        given = tools["paint"].input_schema["properties"]
        assert given["colour"] == {
            "type": "string",
            "enum": ["red", "blue"],
            "title": "Colour",
            "description": "Of the wall.",
            "default": "red",
        }
        assert given["pet"]["discriminator"] == {"propertyName": "kind"}
        assert (given["at"]["items"], given["anything"]["items"]) == ({"type": "number"}, {})
        assert given["span"]["items"] == {"anyOf": [{"type": "object"}, {"type": "string"}]}
        assert "items" in tools["paint"].output_schema["properties"]["result"]
        for schema in (tools["grow"].input_schema, tools["grow"].output_schema):
            assert list(schema["$defs"]) == ["Tree"]
            assert schema["$defs"]["Tree"]["properties"]["colour"]["enum"] == ["red", "blue"]
        arguments = {"page": {}, "pet": {"kind": "cat"}, "at": [1, 2], "span": [{}], "anything": [1]}
        Draft202012Validator(tools["paint"].input_schema).validate(arguments)
        assert await result(client, "paint", **arguments) == [{"kind": "cat", "lives": 9}, "red"]


@pytest.mark.parametrize("revision", [OLD, NEW])
async def test_null_means_not_given_where_it_can_mean_nothing_else(serve, agent, revision):
    async def answer(context, params):
        return ElicitResult(action="accept", content={"size": None})

    server, unset = await serve(agent, mcp=True), {"size": None, "items": None}
    async with official(server, revision, elicitation_callback=answer) as client:
        assert await result(client, "find", q="a", limit=None, after=None, loose=None) == [
            "a",
            10,
            None,
            None,
        ]
        for arguments, pointer in [({"q": None}, "/q"), ({"q": "a", "other": None}, "/other")]:
            reply = await client.call_tool("find", arguments)
            assert reply.is_error and pointer in reply.content[0].text
        pets = [{"kind": "cat", "lives": None}, {"kind": "dog", "lives": None}]
        assert await result(
            client, "nested", pets=pets, by_name={"a": unset, "b": None}, span=[unset], either=unset
        ) == [[{"kind": "cat", "lives": 9}, pets[1]], {"a": FILLED, "b": None}, [FILLED, ""], unset]
        tree = {"children": [{"colour": None, "children": None}]}
        assert (await result(client, "grow", tree=tree))["children"] == [{"colour": "red", "children": []}]
        assert await result(client, "pages", given=[unset]) == [FILLED]
        assert await result(client, "confirm", limit=None) == [10, FILLED]
    async with http_client(server) as http:
        assert (await http.post("/shop/find", json={"q": "a", "limit": None})).status_code == 400


def test_a_users_data_is_left_alone():
    data = {"$ref": "#/$defs/A", "type": "array"}
    held = {"default": data, "examples": [data], "const": data, "enum": [data], "x-own": data}
    link = {"$ref": "#/$defs/A"}
    schema = {"properties": {"$ref": link, "items": held, "default": link}, "$defs": {"A": {"type": "null"}}}
    wanted = {"properties": {"$ref": {"type": "null"}, "items": held, "default": {"type": "null"}}}
    assert for_hosts(schema) == for_hosts(prefixed(schema, "Input.")) == wanted


@pytest.mark.parametrize(
    "part",
    [
        {"$ref": "#/$defs/Short", "maxLength": 3},
        {"$ref": "#/$defs/Short", "minLength": 1},
        {"type": "array", "prefixItems": [{"type": "string"}]},
        {"type": "array", "prefixItems": [{"type": "string"}], "unevaluatedItems": False},
        {"type": ["array", "null"], "prefixItems": [{"$ref": "#/$defs/Short"}, {}], "maxItems": 2},
    ],
)
def test_the_same_values_are_valid(part):
    schema = part | {"$defs": {"Short": {"type": "string", "maxLength": 2}}}
    before, after = Draft202012Validator(schema), Draft202012Validator(for_hosts(schema))
    assert "$" not in json.dumps(after.schema)
    for value in ("", "ab", "abc", None, [], ["a"], ["abc"], ["a", 1], [1], ["a", 1, 2]):
        assert before.is_valid(value) == after.is_valid(value), value


@pytest.mark.parametrize(("uses", "levels"), [(2, 60), (10, 12), (1, 300)])
def test_a_schema_stays_small_and_shallow(uses, levels):
    def level(number):
        return {"properties": {f"p{n}": {"$ref": f"#/$defs/M{number + 1}"} for n in range(uses)}}

    definitions = {f"M{n}": level(n) for n in range(1, levels)} | {f"M{levels}": {"type": "integer"}}
    schema = for_hosts(level(0) | {"$defs": definitions})
    assert len(json.dumps(schema)) < 110_000 and schema["$defs"]
    good, bad = 1, "a"
    for _ in range(levels):
        good, bad = {"p0": good}, {"p0": bad}
    if levels < 100:  # the validator recurses
        assert Draft202012Validator(schema).is_valid(good) and not Draft202012Validator(schema).is_valid(bad)


def test_a_recursive_union_keeps_its_mapping():
    choice = {
        "oneOf": [{"$ref": "#/$defs/A"}],
        "discriminator": {"propertyName": "kind", "mapping": {"a": "#/$defs/A"}},
    }
    schema = {"properties": {"x": choice}, "$defs": {"A": {"properties": {"next": choice}}}}
    assert for_hosts(schema) == schema


def test_a_form_describes_a_nested_value_in_place():
    answer = create_model("Answer", page=(Page, ...), at=(tuple[int, int], ...), colour=(Colour, ...))
    fields = Form(answer.model_json_schema()).schema["properties"]
    assert "$" not in json.dumps(fields) and '"size"' in fields["page"]["description"]
    assert '"items":{"type":"integer"}' in fields["at"]["description"]
    assert fields["colour"]["enum"] == ["red", "blue"]
