"""A value means the same on every transport."""

import random

import jsonschema
import pytest

from tests.support.sample import Parcel


async def test_plain_calls(wire):
    assert await wire.result("add", {"a": 1, "b": 2}) == 3
    assert await wire.result("add", {"a": 1}) == 1
    assert await wire.result("multiply", {"a": 6, "b": 7}) == 42
    assert await wire.result("echo") is None


async def test_large_integers_stay_exact(wire):
    for skill, name in (("add", "a"), ("echo", "value")):
        result = await wire.result(skill, {name: 2**70 + 1})
        assert (result, type(result)) == (2**70 + 1, int)
    assert type(await wire.result("echo", {"value": 3})) is int
    assert type(await wire.result("echo", {"value": 3.0})) is float


async def test_lossless_coercion_is_allowed(wire):
    assert await wire.result("add", {"a": "5", "b": 1.0}) == 6
    assert await wire.result("maybe", {"value": "5"}) == 5
    assert (await wire.result("forward", {"parcel": '{"label": "as text"}'}))["label"] == "as text"
    assert await wire.result("text", {"value": '{"stays": "text"}'}) == '{"stays": "text"}'


async def test_lossy_or_wrong_values_are_refused_by_pointer(wire):
    for skill, params, pointer in [
        ("add", {"a": 1.5}, "/a"),
        ("add", {"a": True}, "/a"),
        ("add", {"a": 9007199254740993.0}, "/a"),
        ("add", {}, "/a"),
        ("half", {"value": "NaN"}, "/value"),
        ("half", {"value": 2**70 + 1}, "/value"),
        ("text", {"value": 5}, "/value"),
        ("forward", {"parcel": {"label": "x", "weight": "Infinity"}}, "/parcel/weight"),
        ("forward", {"parcel": {"label": "x", "content": "not base64!"}}, "/parcel/content"),
    ]:
        problem = await wire.problem(skill, params)
        assert (problem["status"], problem["code"]) == (400, "invalid-input"), params
        assert [error["pointer"] for error in problem["errors"]] == [pointer]


@pytest.mark.raw_frames
async def test_numbers_that_json_lacks_are_refused(wire):
    for skill in ("half", "echo"):
        for number in (b"NaN", b"-Infinity", b"1e400"):
            problem = await wire.problem(skill, b'{"value": %b}' % number)
            assert (problem["code"], problem["errors"][0]["pointer"]) == ("invalid-input", "/value")


async def test_an_unknown_parameter_is_refused_with_the_nearest_name(wire):
    problem = await wire.problem("text", {"value": "x", "valeu": "y"})
    assert problem["errors"] == [{"pointer": "/valeu", "detail": "Unknown parameter. Did you mean 'value'?"}]


async def test_bytes_are_base64(wire, probe):
    assert await wire.result("raw") == "/wA="
    assert (await wire.result("forward", {"parcel": {"label": "x", "content": "/wA="}}))["content"] == "/wA="
    assert probe.log == [Parcel(label="x", content=b"\xff\x00")]


async def test_output_satisfies_the_published_schema(wire):
    result = await wire.result("moment")
    assert result == ["2030-01-02T03:04:05", "1E-9"]
    skills = {skill["id"]: skill for skill in (await wire.result(op="describe"))["skills"]}
    jsonschema.validate(result, skills["moment"]["output"], format_checker=jsonschema.FormatChecker())


async def test_unicode_line_breaks_do_not_split_a_frame(wire):
    text = "a\u2028b\u2029c\u0085d\ne\r\x00 \U0001f600"
    assert await wire.result("text", {"value": text}) == text
    frames = await (await wire.open("shout", inputs=[text])).rest()
    assert frames[0]["data"] == text.upper()


@pytest.mark.large_messages
async def test_a_five_megabyte_message_goes_both_ways(wire):
    text = "é" * 100 + "x" * 5_000_000
    assert await wire.result("text", {"value": text}) == text


async def test_random_values_come_back_unchanged(wire):
    rng = random.Random(2030)

    def text():
        return "".join(chr(rng.choice([rng.randrange(128), rng.randrange(0xD800), 0x2028])) for _ in range(6))

    def value(depth):
        leaves = [None, rng.random() < 0.5, rng.getrandbits(100) - 2**99, rng.uniform(-1, 1) * 1e200, text()]
        if depth == 0:
            return rng.choice(leaves)
        children = [value(depth - 1) for _ in range(rng.randrange(4))]
        return rng.choice([children, {text(): child for child in children}])

    for _ in range(40):
        sent = value(3)
        assert repr(await wire.result("echo", {"value": sent})) == repr(sent)
