"""How a target is declared, and how its inputs are changed."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterator
from typing import Any

import atheris

Target = Callable[[bytes], None]

TARGETS: dict[str, tuple[Target, list[bytes]]] = {}

_AWKWARD = [
    *(None, True, False, 0, -1, 1.5, 2**31, 2**63, -(2**64), 10**400, 1e308, 5e-324, float("nan")),
    *("", " ", "\0", "\r\n", "\ud800", "é", "²", "٣", "a" * 300, "9" * 5000, "%", "../", "http://[", "//a:b"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"),
    *([], {}, [None], [[]], [{}], {"": None}, {"type": []}, {"$ref": "#"}),
]


def target(*seeds: object) -> Callable[[Target], Target]:
    """A seed that is not bytes is written as JSON."""

    def declare(function: Target) -> Target:
        written = [seed if isinstance(seed, bytes) else json.dumps(seed).encode() for seed in seeds]
        TARGETS[function.__name__] = function, written
        return function

    return declare


def parsed(data: bytes) -> Any:
    """None unless it is JSON."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def mutate(data: bytes, longest: int, seed: int) -> bytes:
    """Most changes to the bytes of JSON only break its syntax, so JSON mostly has one of its values changed."""
    rng = random.Random(seed)
    document = parsed(data) if data.count(b"[") + data.count(b"{") < 200 else None
    if not (places := [*_places(document)]) or rng.random() < 0.15:
        return bytes(atheris.Mutate(data, longest))
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    borrowed = json.loads(json.dumps(other[other_key]))
    match rng.randrange(8):
        case 0:
            del parent[key]
        case 1:
            parent[key] = borrowed
        case 2 if isinstance(parent, list):
            parent.append(borrowed)
        case 2:
            parent[str(other_key)] = borrowed
        case 3 | 4 | 5 if isinstance(parent[key], str):
            text = parent[key].encode(errors="replace") or b"a"
            parent[key] = atheris.Mutate(text, len(text) + 20).decode(errors="replace")
        case 6 if isinstance(text := parent[key], str):
            at = rng.randrange(len(text) + 1)
            parent[key] = text[:at] + str(rng.choice(_AWKWARD)) + text[at + rng.randrange(2) :]
        case _:
            parent[key] = rng.choice(_AWKWARD)
    changed = json.dumps(document).encode()
    return changed if len(changed) <= longest else data


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def cut(data: bytes, size: int) -> list[bytes]:
    return [data[at : at + size] for at in range(0, len(data), size)]
