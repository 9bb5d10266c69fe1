"""Whether one JSON Schema accepts every value that another allows, and where it does not.

What cannot be decided is reported. One thing is assumed: where a schema lists `properties` and says nothing of
other members, no others are sent. Without that, every new optional field would be a break.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

from jsonschema import Draft202012Validator, FormatChecker, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from agentserve.core.problems import quoted

Branch = dict[str, Any]  # a schema of one type, with no reference or union at its top

_TYPES = {
    "null": "null",
    "boolean": "a boolean",
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
    "array": "an array",
    "object": "an object",
}
_SIZES = {
    "string": ("Length", "characters"),
    "array": ("Items", "items"),
    "object": ("Properties", "members"),
}
_STRING_RULES = ("pattern", "format", "contentEncoding", "contentMediaType")
# These pass if both schemas have the same ones.
_OPAQUE = frozenset(
    {"not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames", "contentSchema"}
    | {"dependentRequired", "dependentSchemas", "dependencies"}
)
# These change the meaning of their neighbours, so they pass only in a schema that is the same throughout.
_CONTEXTUAL = frozenset(
    {"patternProperties", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$id"}
)
_COMBINING = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_RULES = (frozenset(Draft202012Validator.VALIDATORS) | _OPAQUE | set(_STRING_RULES)) - _COMBINING
_READ_TOGETHER = (
    {"properties", "additionalProperties"},
    {"prefixItems", "items"},
    {"if", "then", "else"},
    {"contains", "minContains", "maxContains"},
)
_DEFINED = re.compile(r"#/\$defs/[^/%]+")  # checked along with the root
_MOST_BRANCHES = 2000
_MOST_MISMATCHES = 100


class Mismatch(NamedTuple):
    """By kind: `text` names values that are refused; a member may be missing, or is dropped; `text` is a doubt."""

    kind: Literal["values", "missing", "dropped", "unknown"]
    text: str = ""
    path: tuple[str | int, ...] = ()  # in the value, with "*" for any item or member


class _Undecidable(Exception):
    pass


def mismatches(sent: Any, accepted: Any, *, older: Literal["sent", "accepted"]) -> list[Mismatch]:
    """Empty only if all that fits `sent` fits `accepted`, and the older one has no member that the newer lacks."""
    try:
        if _text(sent) == _text(accepted):
            return []
        return _Comparison(_Document(sent), _Document(accepted), older).compare(sent, accepted)
    except SchemaError:
        return [Mismatch("unknown", "it is not valid JSON Schema 2020-12")]
    except OverflowError:
        return [Mismatch("unknown", "it has a number that is too large to compare")]
    except RecursionError:
        return [Mismatch("unknown", "it is nested too deeply, or refers to itself without end")]


class _Document:
    def __init__(self, root: Any) -> None:
        """Raises SchemaError."""
        self._root = root
        self._check()
        self._validator = Draft202012Validator(root, registry=Registry())  # which fetches nothing
        self._branches: dict[int, list[Branch]] = {}

    def _check(self) -> None:
        """The meta-schema lets NaN through, and does not look where a reference leads."""
        schemas = {"#": self._root}
        for part in _parts(self._root):
            if isinstance(part, float) and not math.isfinite(part):
                raise SchemaError("JSON has no such number.")
            if (
                isinstance(part, dict)
                and isinstance(to := part.get("$ref"), str)
                and not _DEFINED.fullmatch(to)
            ):
                with contextlib.suppress(_Undecidable):
                    schemas[to] = self.target(to)
        for schema in schemas.values():
            Draft202012Validator.check_schema(schema, format_checker=FormatChecker(formats=()))

    def allows(self, branch: Branch, value: Any) -> bool:
        try:
            return self._validator.evolve(schema=branch).is_valid(value)
        except (Unresolvable, re.error):
            raise _Undecidable("it has a reference or a pattern that cannot be read") from None

    def target(self, reference: str) -> Any:
        found = self._root
        try:
            if not re.match(r"#(/|$)", reference):
                raise LookupError
            for step in unquote(reference).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                found = found[int(name) if isinstance(found, list) else name]
            if not isinstance(found, dict | bool):
                raise LookupError
        except (LookupError, TypeError, ValueError):
            raise _Undecidable(f"the reference {quoted(reference)} cannot be followed") from None
        return found

    def fingerprint(self, schema: Any) -> str:
        """Equal for two schemas that are the same, with all that they refer to."""
        reached, waiting = {"": schema}, [schema]
        while waiting:
            part = waiting.pop()
            if isinstance(part, dict) and isinstance(to := part.get("$ref"), str) and to not in reached:
                reached[to] = self.target(to) if to.startswith("#") else None
                waiting.append(reached[to])
            waiting += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        return _text(reached)

    def branches(self, schema: Any) -> list[Branch]:
        """A value fits the schema if it fits any of these."""
        if id(schema) not in self._branches:
            self._branches[id(schema)] = self._expand(schema)
        return self._branches[id(schema)]

    def _expand(self, schema: Any) -> list[Branch]:
        if isinstance(schema, bool):
            return [{"type": name} for name in _TYPES if schema and name != "integer"]
        if found := sorted(_CONTEXTUAL.intersection(schema) - ({"$id"} if schema is self._root else set())):
            raise _Undecidable(f"it uses `{found[0]}`")
        own = {key: value for key, value in schema.items() if key in _RULES}
        named = own.get("type", [name for name in _TYPES if name != "integer"])
        result = [own | {"type": name} for name in ([named] if isinstance(named, str) else named)]
        parts = [self.target(schema["$ref"])] if "$ref" in schema else []
        factors = [self.branches(part) for part in [*parts, *schema.get("allOf", ())]]
        for keyword in ("anyOf", "oneOf"):
            if options := [self.branches(option) for option in schema.get(keyword, ())]:
                if keyword == "oneOf" and "discriminator" not in schema and self._may_overlap(options):
                    raise _Undecidable("the choices of a `oneOf` may overlap")
                factors.append([branch for option in options for branch in option])
        for factor in factors:
            result = [both for one in result for other in factor if (both := _both(one, other))]
            if len(result) > _MOST_BRANCHES:
                raise _Undecidable("it has too many choices")
        return result

    def _may_overlap(self, options: list[list[Branch]]) -> bool:
        pairs = (pair for two in itertools.combinations(options, 2) for pair in itertools.product(*two))
        return any(
            _common_type(one, other) and not _tags_differ(one, other, required=True) for one, other in pairs
        )


class _Comparison:
    def __init__(self, sent: _Document, accepted: _Document, older: str) -> None:
        self._sent, self._accepted, self._older = sent, accepted, older
        self._verdicts: dict[tuple[int, int], list[Mismatch]] = {}

    def compare(self, sent: Any, accepted: Any) -> list[Mismatch]:
        key = id(sent), id(accepted)
        if key not in self._verdicts:
            earlier = len(self._verdicts)
            self._verdicts[key] = []  # assumed, where a recursive type comes back to this pair
            if found := self._judge(sent, accepted):
                for later in list(self._verdicts)[earlier:]:  # those that passed may rest on the assumption
                    if not self._verdicts[later]:
                        del self._verdicts[later]
            self._verdicts[key] = found
        return self._verdicts[key]

    def _judge(self, sent: Any, accepted: Any) -> list[Mismatch]:
        if accepted is True or accepted == {}:
            return []
        try:
            choices = self._accepted.branches(accepted)
            found = [each for branch in self._sent.branches(sent) for each in self._place(branch, choices)]
            return list(dict.fromkeys(found))[:_MOST_MISMATCHES]
        except _Undecidable as doubt:
            try:
                same = self._sent.fingerprint(sent) == self._accepted.fingerprint(accepted)
            except _Undecidable:
                same = False
            return [] if same else [Mismatch("unknown", str(doubt))]

    def _place(self, sent: Branch, choices: list[Branch]) -> list[Mismatch]:
        if (values := _listed(sent)) is not None:
            allowed = (value for value in values if self._sent.allows(sent, value))
            return [each for value in allowed for each in self._place_value(value, sent, choices)]
        typed = [choice for choice in choices if _common_type(sent, choice) == sent["type"]]
        if not typed:
            fractional = sent["type"] == "number" and any(choice["type"] == "integer" for choice in choices)
            return [Mismatch("values", "a fraction" if fractional else _TYPES[sent["type"]])]
        likely = [choice for choice in typed if not _tags_differ(sent, choice, required=False)]
        if not likely and len(typed) > 1:
            tags = ", ".join(f"{name}={_text(value)}" for name, value in _tags(sent).items())
            return [Mismatch("values", f"an object with {tags}")]
        nearest = min((list(self._fit(sent, choice)) for choice in likely or typed), key=len)
        if nearest and len(likely) > 1:  # together they may still cover it
            return [Mismatch("unknown", f"no one choice of a union covers {_TYPES[sent['type']]}"), *nearest]
        return nearest

    def _place_value(self, value: Any, sent: Branch, choices: list[Branch]) -> list[Mismatch]:
        fitting = [choice for choice in choices if self._accepted.allows(choice, value)]
        if not fitting:
            return [Mismatch("values", _text(value))]
        unchecked = _STRING_RULES[1:] if isinstance(value, str) else ()  # the validator passes over these
        if any(all(choice.get(rule) in (None, sent.get(rule)) for rule in unchecked) for choice in fitting):
            return []
        return [Mismatch("unknown", f"{_text(value)} may not have the format")]

    def _fit(self, sent: Branch, accepted: Branch) -> Iterator[Mismatch]:
        if "enum" in accepted or "const" in accepted:
            yield Mismatch("values", f"{_TYPES[sent['type']]} other than {_text(_listed(accepted))[1:-1]}")
        if opaque := {key: accepted[key] for key in _OPAQUE.intersection(accepted)}:
            theirs = {key: sent[key] for key in _OPAQUE.intersection(sent)}
            if self._accepted.fingerprint(opaque) != self._sent.fingerprint(theirs):
                yield Mismatch("unknown", f"it uses `{min(opaque)}`")
        if sent["type"] in _SIZES:
            suffix, unit = _SIZES[sent["type"]]
            if _least(sent, suffix) < (least := accepted.get(f"min{suffix}", 0)):
                yield Mismatch("values", f"{_TYPES[sent['type']]} of fewer than {least} {unit}")
            if sent.get(f"max{suffix}", math.inf) > (most := accepted.get(f"max{suffix}", math.inf)):
                yield Mismatch("values", f"{_TYPES[sent['type']]} of more than {most} {unit}")
        rules = {"string": _strings, "array": self._arrays, "object": self._objects}
        yield from rules.get(sent["type"], _numbers)(sent, accepted)

    def _arrays(self, sent: Branch, accepted: Branch) -> Iterator[Mismatch]:
        most = sent.get("maxItems", math.inf)
        if accepted.get("uniqueItems") and not sent.get("uniqueItems") and most > 1:
            yield Mismatch("values", "an array with repeated items")
        fixed = max(len(side.get("prefixItems", ())) for side in (sent, accepted))
        for index in range(int(min(fixed + 1, most))):
            yield from self._inside(
                index if index < fixed else "*", _item(sent, index), _item(accepted, index)
            )

    def _objects(self, sent: Branch, accepted: Branch) -> Iterator[Mismatch]:
        ours, theirs = sent.get("properties", {}), accepted.get("properties", {})
        our_others = sent.get("additionalProperties", "properties" not in sent)
        their_others = accepted.get("additionalProperties", True)
        required = sent.get("required", ())
        for name in dict.fromkeys([*ours, *theirs, *required, *accepted.get("required", ())]):
            if self._older == "sent":
                dropped = name in ours and name not in theirs and not accepted.get("additionalProperties")
                dropped = dropped and ("properties" in accepted or their_others is False)
            else:
                dropped = name in theirs and name not in ours and our_others is False
            if dropped:
                yield Mismatch("dropped", path=(name,))
                continue
            if name in accepted.get("required", ()) and name not in required:
                yield Mismatch("missing", path=(name,))
            undeclared = sent.get("additionalProperties", True) if name in required else our_others
            yield from self._inside(name, ours.get(name, undeclared), theirs.get(name, their_others))
        yield from self._inside("*", our_others, their_others)

    def _inside(self, step: str | int, sent: Any, accepted: Any) -> list[Mismatch]:
        found = self.compare(sent, accepted)
        if found and accepted is False:
            return [Mismatch("values", "a value", (step,))]
        return [each._replace(path=(step, *each.path)) for each in found]


def _parts(value: Any) -> Iterator[Any]:
    yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(inner)


def _strings(sent: Branch, accepted: Branch) -> Iterator[Mismatch]:
    for rule in _STRING_RULES:
        if rule in accepted and rule not in sent:
            yield Mismatch("values", f"a string outside the {rule} {_text(accepted[rule])}")
        elif rule in accepted and accepted[rule] != sent[rule]:
            yield Mismatch("unknown", f"its {rule} has changed")


def _numbers(sent: Branch, accepted: Branch) -> Iterator[Mismatch]:
    whole = sent["type"] == "integer"
    for sign, name, side in ((1, "Minimum", "below"), (-1, "Maximum", "above")):
        if _bound(sent, name, sign, whole) < _bound(accepted, name, sign, whole):
            limit, exclusive = _bound(accepted, name, sign, False)
            yield Mismatch("values", f"a number {'at or ' * exclusive}{side} {sign * limit}")
    if "multipleOf" in accepted:
        step = sent.get("multipleOf", 1 if whole else None)
        if step is None or Fraction(str(step)) % Fraction(str(accepted["multipleOf"])):
            yield Mismatch("values", f"a number that is not a multiple of {accepted['multipleOf']}")


def _bound(branch: Branch, name: str, sign: int, whole: bool) -> tuple[float, bool]:
    """As a lower bound, and whether it is exclusive, so that the greater pair is the stricter."""
    keywords = ((name.lower(), False), (f"exclusive{name}", True))
    given = [(sign * branch[key], exclusive) for key, exclusive in keywords if key in branch]
    limit, exclusive = max(given, default=(-math.inf, False))
    if whole and -math.inf < limit < math.inf:
        return (math.floor(limit) + 1 if exclusive else math.ceil(limit)), False
    return limit, exclusive


def _least(branch: Branch, suffix: str) -> int:
    required = len(branch.get("required", ())) if branch["type"] == "object" else 0
    return max(int(branch.get(f"min{suffix}", 0)), required)


def _item(array: Branch, index: int) -> Any:
    fixed = array.get("prefixItems", ())
    return fixed[index] if index < len(fixed) else array.get("items", True)


def _listed(branch: Branch) -> list[Any] | None:
    """A list that holds all of its values, if there is one."""
    if "const" in branch:
        return [branch["const"]]
    few: dict[str, list[Any]] = {"null": [None], "boolean": [False, True]}
    return branch.get("enum", few.get(branch["type"]))


def _common_type(one: Branch, other: Branch) -> str | None:
    types = {one["type"], other["type"]}
    return one["type"] if len(types) == 1 else "integer" if types == {"integer", "number"} else None


def _both(one: Branch, other: Branch) -> Branch | None:
    """Their intersection, or None if that is plainly empty."""
    if (common := _common_type(one, other)) is None:
        return None
    for group in (*_READ_TOGETHER, *({key} for key in one if key != "type")):
        ours, theirs = ({key: side[key] for key in group if key in side} for side in (one, other))
        if ours and theirs and _text(ours) != _text(theirs):
            raise _Undecidable(f"it gives `{min(ours)}` twice for one value")
    return one | other | {"type": common}


def _tags(branch: Branch) -> dict[str, Any]:
    members = branch.get("properties", {}) if branch["type"] == "object" else {}
    return {name: one["const"] for name, one in members.items() if isinstance(one, dict) and "const" in one}


def _tags_differ(one: Branch, other: Branch, required: bool) -> bool:
    ours, theirs = _tags(one), _tags(other)
    present = {*one.get("required", ()), *other.get("required", ())} if required else ours
    return any(ours[name] != theirs[name] for name in ours if name in theirs and name in present)


def _text(value: Any) -> str:
    """Unlike `==`, it tells true from 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
