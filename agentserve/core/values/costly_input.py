"""Guards against input whose validation costs out of all proportion to its size."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from time import thread_time
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from agentserve.core.problems import Problem
from agentserve.core.values.input_rules import EXACT
from agentserve.core.values.nodes import Node, nodes_in

_HASHED = {"set": "items_schema", "frozenset": "items_schema", "dict": "keys_schema"}
_MOST_ALIKE = 64
_SECONDS = 0.25
_SECONDS_PER_BYTE = 2e-6

_budget = threading.local()


def guarded_validator(schema: Any, long: bool) -> Callable[[bytes], Any]:
    """Changes the schema. A `long` text needs more guards, which short ones are spared."""
    if long:
        for node in nodes_in(schema):
            if node["type"] in ("list", "tuple", "set", "frozenset", "dict"):
                node["fail_fast"] = True  # a fault costs far more than a value
    guards = [_guard_unions(schema), long and _guard_hashes(schema)]
    validate = SchemaValidator(schema, _use_prebuilt=False).validate_json
    return _on_a_budget(validate) if any(guards) else validate


def _guard_hashes(schema: Node) -> bool:
    """Unlike a string's, a number's hash can be chosen, and a set of n that share one takes n * n steps."""
    places = [
        (node, key)
        for node in nodes_in(schema)
        if (key := _HASHED.get(node["type"])) in node and node[key]["type"] != "str"
    ]
    for node, key in places:
        node[key] = core_schema.no_info_after_validator_function(_check_hash, node[key])
    return bool(places)


def _guard_unions(schema: Node) -> bool:
    """Without a discriminator every branch is tried at every level, so recursion doubles the work."""
    definitions = {definition["ref"]: definition for definition in schema.get("definitions", ())}

    def reached(start: Any) -> set[str]:
        found: set[str] = set()
        pending = [start]
        while pending:
            refs = {node.get("schema_ref") for node in nodes_in(pending.pop())}
            fresh = definitions.keys() & refs - found
            found |= fresh
            pending.extend(definitions[ref] for ref in fresh)
        return found

    risky = {}
    for ref, definition in definitions.items():
        for union in (node for node in nodes_in(definition) if node["type"] == "union"):
            choices = (choice[0] if type(choice) is tuple else choice for choice in union["choices"])
            kinds = sorted(choice["type"] for choice in choices if ref in reached(choice))
            if len(kinds) > 1 and kinds != ["dict", "list"]:  # no value can be both of those
                risky[id(union)] = union
    for union in risky.values():
        # A branch that never matches, so the others still see the JSON as it came.
        union["choices"] = [
            (core_schema.no_info_plain_validator_function(_check_time), EXACT),
            *union["choices"],
        ]
    return bool(risky)


def _on_a_budget(validate: Callable[[bytes], Any]) -> Callable[[bytes], Any]:
    def budgeted(text: bytes) -> Any:
        _budget.ends = thread_time() + _SECONDS + len(text) * _SECONDS_PER_BYTE
        _budget.hashes = {}
        try:
            return validate(text)
        finally:
            _budget.hashes = None

    return budgeted


def _check_hash(value: Any) -> Any:
    with contextlib.suppress(TypeError):  # Pydantic refuses what has no hash
        alike = _budget.hashes.setdefault(hash(value), [])
        if value not in alike:
            alike.append(value)
        if len(alike) > _MOST_ALIKE:
            raise Problem.of("malformed", "The input has too many keys or set members that share one hash.")
    return value


def _check_time(value: Any) -> None:
    if thread_time() > _budget.ends:
        raise Problem.of(
            "malformed",
            "The input is nested too deeply to be checked against a union of types that has no discriminator.",
        )
    raise ValueError
