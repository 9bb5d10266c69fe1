import functools
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import jsonschema
import pytest
from pydantic import Field

from agentserve import Agent, Context, DefinitionError, Depends, Server, SyncContext, skill
from tests.core.definition import postponed


async def test_postponed_annotations_resolve_and_the_context_is_not_published(direct):
    call = await direct(postponed.paint)
    assert call.skill.signature.parameters.schema["properties"] == {
        "colour": {"enum": ["red", "green"], "type": "string"}
    }
    assert await call(colour="red") == "red"


async def test_hints_come_from_the_wrapped_function_and_the_wrapper_runs(direct):
    call = await direct(postponed.wrapped)
    before = postponed.wrapped.calls
    tree = await call(colour="red")
    assert (tree["children"][0]["name"], postponed.wrapped.calls) == ("leaf", before + 1)
    schema = call.skill.signature.output.schema
    assert schema["type"] == "object"
    jsonschema.validate(tree, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid({"name": "x", "children": [{"name": 1}]})
    assert await (await direct(postponed.plainly_wrapped))(colour="green") == "green"


async def test_an_object_s_marked_methods(direct):
    call = await direct(postponed.Greeter())
    assert call.skill.signature.parameters.schema["properties"] == {
        "name": {"type": "string", "description": "Who to greet."}
    }
    assert [await call("greet", name="Ada"), await call("make"), await call("version")] == [
        "Hello, Ada!",
        "Greeter",
        1,
    ]


async def test_descriptions_come_from_the_docstring_unless_a_field_has_one(direct):
    compiled = (await direct(postponed.documented)).skill
    assert compiled.description == "Find passages."
    assert compiled.signature.parameters.schema["properties"] == {
        "query": {"type": "string", "description": "What to look for."},
        "limit": {"type": "integer", "description": "From the field.", "minimum": 1, "default": 10},
    }


async def test_a_description_falls_back_to_the_id(direct):
    assert (await direct(skill(lambda: 1, id="getWeather_now"))).skill.description == "Get weather now"


async def test_any_legal_name_and_any_kind_of_parameter(direct):
    def odd(
        self: int, /, _private: int, model_config: int, *, schema: int, größe: int = Field(5), **rest: int
    ):
        return [self, _private, model_config, schema, größe, rest]

    call = await direct(odd)
    assert await call(self=1, _private=2, model_config=3, schema=4, more="6") == [1, 2, 3, 4, 5, {"more": 6}]


async def test_any_callable(direct):
    class Adder:
        async def __call__(self, a: int, b: int) -> int:
            """Adds."""
            return a + b

    @dataclass
    class Point:
        x: int

    assert await (await direct(Adder()))(a=1, b=2) == 3
    partial = await direct(functools.partial(Adder(), 10))
    assert (await partial(b=2), partial.skill.id, partial.skill.description) == (12, "Adder", "Adds.")
    assert await (await direct(Point))(x="1") == {"x": 1}


async def test_a_function_that_returns_an_iterator_streams(direct):
    async def numbers():
        yield 1

    def returns_sync() -> Iterator[int]:
        return iter([1])

    def returns_async() -> AsyncIterator[int]:
        return numbers()

    async def awaits_first() -> AsyncIterator[int]:
        return numbers()

    for function in (numbers, returns_sync, returns_async, awaits_first):
        assert await (await direct(function))() == [1]


def test_marking_leaves_a_callable_as_it_was():
    def double(number: int) -> int:
        return 2 * number

    assert skill(double) is double
    again, bound = skill(double, id="twice"), skill("abc".upper, id="upper")
    assert (again(2), bound()) == (4, "ABC")
    assert [offer.options.get("id") for offer in Agent("a", skills=[double, again]).offered] == [
        None,
        "twice",
    ]


def unpublishable(fine: int, connection: socket.socket) -> None: ...
def bad_result() -> Callable[[], int]: ...
def variadic(*numbers: int) -> None: ...
def sync_with_context(ctx: Context) -> None: ...
async def async_with_context(ctx: SyncContext) -> None: ...
async def two_streams(a: AsyncIterator[int], b: AsyncIterator[int]) -> None: ...
def wrong_stream(lines: AsyncIterator[str]) -> None: ...
async def stream_in(lines: AsyncIterator[str]) -> None: ...
def needs_a_key(key: str) -> None: ...
def unfilled(value: Annotated[Any, Depends(needs_a_key)]) -> None: ...
def untyped_context(ctx) -> None: ...
def unbound(self) -> None: ...
def fine() -> None: ...


def mistyped() -> list[int]:
    yield 1


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (unpublishable, {}, ["'connection'", "cannot be published", "Depends"]),
        (bad_result, {}, ["the result", "cannot be published"]),
        (postponed.unresolvable, {}, ["'price'", "Decimal", "TYPE_CHECKING"]),
        (variadic, {}, ["'numbers'", "by name"]),
        (sync_with_context, {}, ["'ctx'", "Use SyncContext"]),
        (async_with_context, {}, ["'ctx'", "Use Context"]),
        (untyped_context, {}, ["'ctx'", "Type it as Context"]),
        (unbound, {}, ["'self'", "an instance"]),
        (two_streams, {}, ["'b'", "second input stream"]),
        (wrong_stream, {}, ["'lines'", "Iterator"]),
        (stream_in, {"task": True}, ["'lines'", "task=True"]),
        (unfilled, {}, ["'key'", "needs_a_key"]),
        (mistyped, {}, ["yields", "Iterator"]),
        (fine, {"version": "1.0"}, ["semantic version"]),
        (fine, {"scopes": ["read"]}, ["no authenticator", "auth=", "--jwt-issuer"]),
        (fine, {"scopes": "read"}, ['["read"]']),
        (fine, {"public": True, "scopes": ["read"]}, ["public"]),
        (fine, {"timeout": 0}, ["positive"]),
        (fine, {"sunset": "soon"}, ["a date"]),
        (fine, {"read_only": True, "destructive": True}, ["Remove one"]),
        (fine, {"content_types": {"accepts": ["image/png"]}}, ["str or bytes"]),
        (fine, {"content_types": {"produces": ["image/png"]}}, ["str or bytes"]),
        (fine, {"id": "v2"}, ["routes"]),
        (fine, {"id": "agent.json"}, ["routes"]),
        (fine, {"id": "a/b"}, ["letters"]),
    ],
)
async def test_a_mistake_stops_start_up_with_the_skill_and_the_remedy(serve, function, options, words):
    agent = Agent("shop")
    agent.skill(function, **options)
    with pytest.raises(DefinitionError) as raised:
        await serve(agent)
    for word in [repr(options.get("id", function.__name__)), "'shop'", *words]:
        assert word in str(raised.value)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Agent("a", skills=[fine, fine]), "used twice"),
        (lambda: Agent("a"), "no skills"),
        (lambda: Agent("tasks", skills=[fine]), "tasks-agent"),
        (lambda: Agent("a+#", skills=[fine]), "letters"),
        (lambda: Agent("a", skills=[fine], version="one"), "semantic version"),
        (lambda: Agent("a", skills=[postponed.Greeter]), "instance"),
        (lambda: Agent("a", skills=[3]), "not callable"),
        (lambda: Agent("a", skills=[fine], auth="secret"), "auth="),
        (lambda: [Agent("a", skills=[fine]), Agent("a", skills=[fine])], "Rename one"),
        (lambda: [Agent(name, skills=[fine], default=True) for name in "ab"], "Keep one"),
        (lambda: "agents", "Expected an Agent"),
        (lambda: skill(readonly=True), "Did you mean 'read_only'"),
        (lambda: skill("search"), "id='search'"),
    ],
)
def test_a_mistake_in_an_agent(make, words):
    with pytest.raises(DefinitionError, match=words):
        Server(make)
