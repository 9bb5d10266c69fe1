"""Tells whether the calling code is cleaning up, which decides what a cancelled task may still do."""

from __future__ import annotations

import ast
import asyncio
import linecache
import sys
import traceback
from functools import lru_cache


def handles_cancel() -> bool:
    """Whether a CancelledError is on its way through the caller."""
    error = sys.exception()
    while error is not None and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error is not None


def in_finally() -> bool:
    """Whether a caller is in a `finally` block or an `__exit__`.

    A thread cannot be interrupted, so blocking code may get there after a cancel with no error to show for it.
    """
    return any(
        frame.f_code.co_name == "__exit__" or line in _finally_lines(frame.f_code.co_filename)
        for frame, line in traceback.walk_stack(sys._getframe())
    )


@lru_cache(maxsize=256)
def _finally_lines(filename: str) -> frozenset[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return frozenset()
    blocks = (node.finalbody for node in ast.walk(tree) if isinstance(node, ast.Try | ast.TryStar))
    return frozenset(
        line for block in blocks if block for line in range(block[0].lineno, (block[-1].end_lineno or 0) + 1)
    )
