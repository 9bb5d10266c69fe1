"""Counts that any worker can read exactly, and that outlast a worker's death.

prometheus-client's own multiprocess mode is switched on for a whole process and takes a lock for each
count, which would add a fifth to the cost of a call on the Unix socket.
"""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from agentserve.core.system import open_files

Labels = tuple[str, ...]

MOST_ROWS = 20_000
_CELL = 8


class SharedCounters:
    """Rows of `width` numbers. With a `folder`, they are kept in files of this process's own in it."""

    def __init__(self, width: int, folder: Path | None) -> None:
        self.rows: dict[Labels, memoryview[float]] = {}
        self._width = width
        self._folder = folder
        size = (MOST_ROWS + 1) * width * _CELL  # only the pages in use take memory
        if folder is None:
            self._cells = memoryview(mmap.mmap(-1, size)).cast("d")
            return
        self._names = folder / f"{os.urandom(8).hex()}.labels"
        with self._names.with_suffix(".counts").open("w+b") as file:
            file.truncate(size)
            self._cells = memoryview(mmap.mmap(file.fileno(), size)).cast("d")

    def row(self, labels: Labels) -> memoryview[float]:
        """Past the bound, new labels share one last row."""
        if labels not in self.rows and len(self.rows) >= MOST_ROWS:
            labels = ("other",) * len(labels)
        if labels not in self.rows:
            if self._folder is not None:
                with open_files.reserve.lent(), self._names.open("a") as file:
                    print(json.dumps(labels), file=file)
            start = len(self.rows) * self._width
            self.rows[labels] = self._cells[start : start + self._width]
        return self.rows[labels]

    def of_all_workers(self) -> Iterator[tuple[Labels, list[float]]]:
        if self._folder is None:
            yield from ((labels, [*row]) for labels, row in list(self.rows.items()))
            return
        for names in self._folder.glob("*.labels"):
            *lines, _unfinished = names.read_text().split("\n")
            with names.with_suffix(".counts").open("rb") as counts:
                for line in lines:
                    yield (
                        tuple(json.loads(line)),
                        [*memoryview(counts.read(self._width * _CELL)).cast("d")],
                    )
