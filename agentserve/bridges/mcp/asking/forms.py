"""Any answer's schema as elicitation's flat form, and the filled form as that answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from agentserve.bridges.mcp.nulls import remove_unset
from agentserve.bridges.mcp.schemas import for_hosts, inlined
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.schemas import Schema, admitted_types

# The one field of a form whose answer is not an object.
ONLY_FIELD = "answer"

_FORMATS = ("email", "uri", "date", "date-time")
_BOUNDS = {
    "string": ("minLength", "maxLength"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "boolean": (),
}


class Form:
    """It checks nothing: the question's own reader does, also for what a form cannot say."""

    def __init__(self, answer: Schema) -> None:
        self._answer = answer
        answer = inlined(answer)
        self._whole = not answer.get("properties")
        parts = {ONLY_FIELD: answer} if self._whole else answer["properties"]
        required = [ONLY_FIELD] if self._whole else answer.get("required", [])
        self._fields = {name: _Field(part, answer) for name, part in parts.items()}
        self._nulls = {name: None for name in required if self._fields[name].nullable}
        self.schema: Schema = {
            "type": "object",
            "properties": {name: field.schema for name, field in self._fields.items()},
            "required": [name for name in required if name not in self._nulls],
        }

    def read(self, content: Mapping[str, Any]) -> Any:
        fields = self._fields
        filled = {name: fields[name].read(value) for name, value in content.items() if name in fields}
        value = filled.get(ONLY_FIELD) if self._whole else self._nulls | filled
        remove_unset(value, self._answer)
        return value


class _Field:
    def __init__(self, declared: Schema, root: Schema) -> None:
        self.nullable = "null" in admitted_types(declared, root)
        part = _resolved(declared, root)
        kind = part.get("type")
        self._write: Callable[[Any], Any] = _unchanged
        self.read: Callable[[Any], Any] = _unchanged
        if choices := _choices(part):
            self.schema = {"type": "string", **_options(part, choices, "oneOf")}
            self._write, self.read = _label, lambda label: choices.get(_label(label), label)
        elif kind == "array" and (choices := _choices(item := _resolved(part.get("items", {}), root))):
            options = _options(item, choices, "anyOf")
            items = options if "anyOf" in options else {"type": "string", "enum": options["enum"]}
            self.schema = {"type": "array", "items": items, **_kept(part, "minItems", "maxItems")}
            self._write = lambda values: [_label(value) for value in values]
            self.read = lambda labels: (
                [choices.get(_label(label), label) for label in labels] if type(labels) is list else labels
            )
        elif isinstance(kind, str) and kind in _BOUNDS:
            self.schema = {"type": kind, **_kept(part, *_BOUNDS[kind])}
            if part.get("format") in _FORMATS:
                self.schema["format"] = part["format"]
        else:
            shape = _text(for_hosts(declared | _kept(root, "$defs")))
            hint = f"{part.get('description', '')} Write JSON that fits this schema: {shape}"
            part = part | {"description": hint.strip()}
            self.schema = {"type": "string"}
            self._write, self.read = _text, _parsed
        self.schema |= _kept(part, "title", "description")
        if part.get("default") is not None:
            self.schema["default"] = self._write(part["default"])


def _resolved(part: Schema, root: Schema) -> Schema:
    """Without its reference, and without the null of an optional value."""
    others = [choice for choice in part.get("anyOf", ()) if choice.get("type") != "null"]
    if len(others) == 1:
        part = others[0] | {key: value for key, value in part.items() if key != "anyOf"}
    if "$ref" in part:
        part = root.get("$defs", {}).get(part["$ref"].rpartition("/")[2], {}) | part
    return part


def _choices(part: Schema) -> dict[str, Any]:
    """The allowed values by their labels, since a form can offer only strings."""
    branches = part.get("oneOf") or part.get("anyOf") or [part]
    if "enum" in part:
        values = part["enum"]
    else:
        values = [branch["const"] for branch in branches] if all("const" in one for one in branches) else []
    labelled = {_label(value): value for value in values}
    return labelled if len(labelled) == len(values) else {}


def _options(part: Schema, choices: Mapping[str, Any], keyword: str) -> Schema:
    titled = [branch for branch in part.get("oneOf") or part.get("anyOf", ()) if "title" in branch]
    if len(titled) == len(choices):
        return {keyword: [{"const": _label(one["const"]), "title": one["title"]} for one in titled]}
    return {"enum": list(choices), **_kept(part, "enumNames")}


def _kept(part: Schema, *keywords: str) -> Schema:
    return {keyword: part[keyword] for keyword in keywords if keyword in part}


def _unchanged(value: Any) -> Any:
    return value


def _text(value: Any) -> str:
    return jsontext.dumps(value).decode()


def _label(value: Any) -> str:
    return value if isinstance(value, str) else _text(value)


def _parsed(text: Any) -> Any:
    try:
        return jsontext.loads(text.encode()) if isinstance(text, str) else text
    except Problem:
        return text
