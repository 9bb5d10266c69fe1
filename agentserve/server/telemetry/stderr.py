"""Keeps stderr to one JSON object a line, whatever Python code writes there."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TextIO

_LONGEST_LINE = 65_536


class WrappedLines:
    """Stands in for `sys.stderr`, and writes whole lines to `stream` as `wrap` makes them."""

    def __init__(self, stream: TextIO, wrap: Callable[[str], str]) -> None:
        self.stream = stream
        self._wrap = wrap
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        held = getattr(self._unfinished, "text", "") + text
        whole, _, self._unfinished.text = (
            held.rpartition("\n") if len(held) < _LONGEST_LINE else (held, "", "")
        )
        if whole.strip():
            self.stream.write(self._wrap(whole) + "\n")
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self.write("\n")
        self.stream.flush()

    def isatty(self) -> bool:
        return False  # no colours, and no progress bars that redraw

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def real_stderr() -> TextIO:
    return sys.stderr.stream if isinstance(sys.stderr, WrappedLines) else sys.stderr
