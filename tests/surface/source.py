"""For what no table of the product lists."""

import ast
import functools
import importlib
from pathlib import Path

import agentserve


@functools.cache
def nodes_by_module():
    package = Path(agentserve.__file__).parent
    return [
        (".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"), node)
        for file in sorted(package.rglob("*.py"))
        for node in ast.walk(ast.parse(file.read_bytes()))
    ]


def nodes():
    return [node for _, node in nodes_by_module()]


def values(module, node):
    """The constants that an expression lists or names. What is only known at run time is left out."""
    match node:
        case ast.Constant(value):
            return [value]
        case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts) | ast.Dict(parts):
            return [value for part in parts for value in values(module, part)]
        case ast.Name(name) if name.isupper():
            value = getattr(importlib.import_module(module), name, ())
            return list(value) if isinstance(value, tuple | frozenset | dict) else [value]
    return []
