"""MCP's tools, results, forms and errors as ours. All are plain JSON here, so this needs no SDK."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from agentserve.client.messages import ON_ASK_ADVICE
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.checking import invalid
from agentserve.descriptors.reading.profiles import OURS, member

Json = dict[str, Any]

# In the `_meta` of a result from a server of ours.
PROBLEM_KEY = "agentserve/problem"
CONVERSATION_KEY = "agentserve/conversation"
_ERRORS = {
    -32602: (400, "invalid-input"),
    -32601: (501, "not-implemented"),
    -32021: (409, "input-required"),  # it needs a capability that was not declared
}
# All that a form's field may say. A `$ref` or a `pattern` from a stranger is not followed or run.
_FIELD_RULES = ("type", "enum", "minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")


def skill_of(tool: Mapping[str, Any]) -> Json:
    """As a descriptor writes one."""
    hints = member(tool, "annotations", dict)
    # MCP gives the second hint no meaning beside the first.
    mark = "readOnly" if hints.get("readOnlyHint") else hints.get("destructiveHint") and "destructive"
    return {
        "id": tool["name"],
        "name": tool.get("title") or tool["name"],
        "description": tool.get("description") or "",
        "input": tool["inputSchema"],
        **({"idempotent": True} if hints.get("idempotentHint") or hints.get("readOnlyHint") else {}),
        **({OURS: {mark: True}} if mark else {}),
    }


def value_of(result: Mapping[str, Any]) -> Any:
    """The structured content, or else the content. Raises a tool's error."""
    blocks, notes = result.get("content") or [], member(result, "_meta", dict)
    text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    if result.get("isError"):
        if ours := member(notes, PROBLEM_KEY, dict):
            raise Problem.from_dict(ours)
        raise Problem(422, text or "The tool failed, and did not say why.", code="tool-error")
    if (structured := result.get("structuredContent")) is None:
        if all(block["type"] == "text" for block in blocks):
            return text if blocks else None
        values = [_content(block) for block in blocks]
        return values if len(values) > 1 else values[0]
    # Servers wrap a value that is no object. A real object of that shape is repeated whole as the text.
    if isinstance(structured, dict) and "result" in structured:
        alone = len(structured) == 1 and jsontext.object_in(text.encode()) != structured
        if alone or CONVERSATION_KEY in notes:
            return structured["result"]
    return structured


def _content(block: Mapping[str, Any]) -> Any:
    """A file is an object with `data` or `url`."""
    if block["type"] == "text":
        return block["text"]
    file = block.get("resource", block)
    names = {"data": "data blob", "text": "text", "url": "uri", "media_type": "mimeType", "name": "name"}
    return {ours: file[name] for ours, theirs in names.items() for name in theirs.split() if name in file}


def problem_of(code: int, message: str, data: Any) -> Problem:
    """From a JSON-RPC error."""
    if member(data, "status", int) and member(data, "code", str):
        return Problem.from_dict(data)
    status, name = _ERRORS.get(code, (502, "bad-gateway"))
    advice = f" {ON_ASK_ADVICE}" if name == "input-required" else ""
    return Problem(status, (message[:2000] or f"The MCP server answered {code}.") + advice, code=name)


def question_of(name: str, params: Mapping[str, Any]) -> Json:
    return {"id": name, "text": params.get("message", ""), "schema": params.get("requestedSchema") or {}}


def response_to(question: Mapping[str, Any], answer: Any) -> Json:
    """None declines, and a bare value fills a form's only field. Raises `invalid-input` if it does not fit."""
    from jsonschema import Draft202012Validator

    if answer is None:
        return {"action": "decline"}
    fields = member(question["schema"], "properties", dict)
    required = [name for name in member(question["schema"], "required", list) if isinstance(name, str)]
    if not isinstance(answer, dict) and len(only := required or list(fields)) == 1:
        answer = {only[0]: answer}
    is_schema = Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid
    rules: dict[str, Json] = {}
    for name in fields:  # a rule that means nothing is left to the server that made it
        stated = member(fields, name, dict).items()
        rules[name] = {rule: to for rule, to in stated if rule in _FIELD_RULES and is_schema({rule: to})}
    flat = {"type": ["string", "number", "boolean", "array", "null"], "items": {"type": "string"}}
    form = {"type": "object", "properties": rules, "required": required, "patternProperties": {"": flat}}
    faults = Draft202012Validator(form).iter_errors(answer)
    if found := {jsontext.json_pointer(tuple(fault.path)): f"{fault.message[:200]}." for fault in faults}:
        refusal = invalid("The answer", found)
        refusal.extensions["question"] = question["id"]
        raise refusal
    return {"action": "accept", "content": answer}
