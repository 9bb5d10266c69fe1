import copy
import random

import pytest
from jsonschema import Draft202012Validator

from agentserve.descriptors.compatibility.schemas import mismatches

NUMBERS = [-1, 0, 0.5, 1, 1.5, 2, 3, 4]
STRINGS = ["", "a", "b", "ab", "abc"]
SCALARS = [None, True, False, *NUMBERS, *STRINGS]
NODE = {"$ref": "#/$defs/node"}


def found(sent, accepted, older="sent"):
    return [(kind, "/".join(map(str, path))) for kind, _, path in mismatches(sent, accepted, older=older)]


def model(required=(), **members):
    return {"type": "object", "properties": members, "required": list(required)}


def a_schema(rng, depth, inside=False):
    """Objects always say what other members may be, so the comparison has nothing to assume."""

    def inner():
        return a_schema(rng, depth - 1, True)

    def some(**rules):
        return {name: rng.choice(values) for name, values in rules.items() if rng.random() < 0.3}

    kind = rng.choice(
        ["number", "string", "listed", "other"] + ["array", "object", "object", "union"] * depth
    )
    if kind == "number":
        bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS)
        return {"type": rng.choice(["integer", "number"])} | some(**bounds, multipleOf=[0.5, 1, 2])
    if kind == "string":
        return {"type": "string"} | some(minLength=[1, 2], maxLength=[1, 2], pattern=["^a", "b"])
    if kind == "listed":
        return rng.choice([{"enum": rng.sample(SCALARS, 3)}, {"const": rng.choice(SCALARS)}])
    if kind == "other":
        plain = [{}, {"type": "boolean"}, {"type": ["string", "null"]}, {"not": {"const": 1}}, {"minimum": 1}]
        return dict(rng.choice(plain + [NODE] * 4 * inside))
    if kind == "array":
        sizes = some(minItems=[1, 2], maxItems=[0, 1, 2], uniqueItems=[True], prefixItems=[[inner()]])
        return {"type": "array", "items": inner()} | sizes
    if kind == "object":
        members = {name: inner() for name in rng.sample("abc", rng.randint(0, 2))}
        others = {"additionalProperties": rng.choice([False, False, True, inner()])}
        sizes = some(minProperties=[1], maxProperties=[1], patternProperties=[{"^c": {"type": "null"}}, {}])
        sizes = sizes if rng.random() < 0.3 else {}
        return model(rng.sample("abc", rng.choice([0, 0, 1])), **members) | others | sizes
    keyword = rng.choice(["anyOf", "anyOf", "oneOf", "allOf"])
    return {keyword: [a_schema(rng, depth - 1, inside) for _ in range(2)]}


def changed(rng, schema):
    """A copy in which one keyword, at any depth, is dropped or comes from another schema."""
    result = copy.deepcopy(schema)
    parts = [result, result["$defs"]["node"]]
    for part in parts:
        children = [*part.get("properties", {}).values(), part.get("items"), part.get("additionalProperties")]
        children += [one for name in ("anyOf", "oneOf", "allOf", "prefixItems") for one in part.get(name, ())]
        parts += [child for child in children if isinstance(child, dict)]
    part = rng.choice(parts)
    droppable = sorted(part.keys() - {"$defs", "additionalProperties"})
    if droppable and rng.random() < 0.4:
        del part[rng.choice(droppable)]
    else:
        others = (a_schema(rng, 1) for _ in range(20))
        other = next((one for one in others if one.get("type") == part.get("type")), {})
        part |= {name: value for name, value in other.items() if name not in part or rng.random() < 0.5}
    return result


def a_value(rng, depth):
    kind = rng.choice([None] + [list, dict] * bool(depth))
    if kind is None:
        return rng.choice(SCALARS)
    items = {name: a_value(rng, depth - 1) for name in rng.sample("abcd", rng.choice([0, 1, 1, 1, 2, 3]))}
    return items if kind is dict else list(items.values())


@pytest.mark.parametrize("seed", range(2))
def test_no_change_passes_for_which_jsonschema_finds_a_refused_value(seed):
    rng = random.Random(seed)
    values = [*SCALARS, *(a_value(rng, depth) for depth in [1, 1, 2, 3] * 60)]
    passed = refuted = 0
    for _ in range(80):
        one = a_schema(rng, 2) | {"$defs": {"node": a_schema(rng, 2)}}
        other = changed(rng, changed(rng, changed(rng, one)))
        fits = [
            {index for index, value in enumerate(values) if validator.is_valid(value)}
            for validator in map(Draft202012Validator, (one, other))
        ]
        for sent, accepted, refused in ((one, other, fits[0] - fits[1]), (other, one, fits[1] - fits[0])):
            for older in ("sent", "accepted"):
                verdict = mismatches(sent, accepted, older=older)
                assert verdict or not refused, (sent, accepted, values[min(refused)])
            passed += not verdict and one != other
            refuted += bool(refused)
    assert min(passed, refuted) > 15  # so that neither answer alone would do


def tree(name, leaf):
    node = model(value={"type": leaf}, children={"type": "array", "items": {"$ref": f"#/$defs/{name}"}})
    return {"$defs": {name: node}, "$ref": f"#/$defs/{name}"}


def tagged(*tags, **members):
    return {"oneOf": [model(["kind"], kind={"const": tag}, **members) for tag in tags]}


@pytest.mark.parametrize(
    ("sent", "accepted", "expected"),
    [
        (tree("Old", "integer"), tree("New", "number"), []),
        (
            tree("Old", "number"),
            tree("New", "integer"),
            [("values", "children/*/value"), ("values", "value")],
        ),
        (tagged("a", "b"), tagged("c", "b", "a"), []),
        (tagged("a", "b", "c"), tagged("a", "b"), [("values", "")]),
        (tagged("a", "b", n={}), tagged("a", "b", n={"not": {}}), [("unknown", "n"), ("values", "n")]),
        (model(), model(extra={"type": "string"}), []),
        (model(), model(["extra"], extra={}), [("missing", "extra")]),
        (model(gone={}), model(), [("dropped", "gone")]),
        ({"type": "object"}, model(a={"type": "null"}), [("values", "a")]),
        ({"type": "boolean"}, {"enum": [True, False]}, []),
        ({"const": 1}, {"const": True}, [("values", "")]),
        ({"type": "integer", "exclusiveMinimum": 0}, {"minimum": 1}, []),
        ({"const": "soon"}, {"format": "date"}, [("unknown", "")]),
        ({"type": "string", "pattern": "a"}, {"pattern": "b"}, [("unknown", "")]),
        ({"const": "a"}, {"pattern": r"\p{L}"}, [("unknown", "")]),
        ({"type": "null"}, {"$ref": "other.json"}, [("unknown", "")]),
        ({"type": "null"}, {"$ref": "#"}, [("unknown", "")]),
        ({"type": "null"}, {"type": "nothing"}, [("unknown", "")]),
        ({"type": "null"}, {"$ref": "#/x", "x": {"type": 5}}, [("unknown", "")]),
        ({"type": "null"}, {"$ref": "#/x", "x": {"type": "null"}}, []),
        ({"type": "integer"}, {"multipleOf": float("nan")}, [("unknown", "")]),
        ({"type": "integer"}, {"multipleOf": float("inf")}, [("unknown", "")]),
        ({"type": "integer"}, {"minimum": float("nan")}, [("unknown", "")]),
        ({"const": 10**400}, {"multipleOf": 0.5}, [("unknown", "")]),
        (model(a={"patternProperties": {}}), model(a={"patternProperties": {}}, b={}), []),
    ],
)
def test_a_case(sent, accepted, expected):
    assert sorted(set(found(sent, accepted))) == expected


def test_a_pair_that_passed_on_a_false_assumption_is_judged_again():
    def schema(leaf, top):
        a, b = ({"$ref": f"#/$defs/{name}"} for name in "ab")
        shared = {"a": model(b=b, leaf={"type": leaf}), "b": model(a=a)}
        return model(first=top(a), second=b) | {"$defs": shared}

    accepted = schema("null", lambda a: {"anyOf": [a, {"type": "object"}]})
    assert found(schema("string", lambda a: a), accepted) == [("values", "second/a/leaf")]


def test_models_that_are_shared_at_every_level_are_compared_once():
    def schema(leaf):
        levels = {f"{n}": model(**{name: {"$ref": f"#/$defs/{n + 1}"} for name in "ab"}) for n in range(40)}
        return {"$ref": "#/$defs/0", "$defs": levels | {"40": {"type": leaf}}}

    assert found(schema("integer"), schema("number")) == []
    assert len(found(schema("number"), schema("integer"))) == 100
