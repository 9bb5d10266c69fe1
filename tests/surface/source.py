"""For what no table of the product lists."""

import ast
import functools
from pathlib import Path

import agentserve


@functools.cache
def nodes():
    files = Path(agentserve.__file__).parent.rglob("*.py")
    return [node for file in sorted(files) for node in ast.walk(ast.parse(file.read_bytes()))]
