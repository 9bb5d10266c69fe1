"""Tells `agentserve dev` which of the user's files a server imports, in any of its workers."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import CodeType

# Names the file that gets a line of JSON for each: its path, and its `version_of` before it was read.
VARIABLE = "_AGENTSERVE_IMPORTED_FILES"

_NOT_THE_USERS = tuple(
    folder + os.sep for folder in (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
)


def version_of(path: str) -> list[int] | None:
    """Differs after any save, also one that replaces the file. None if there is no such file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return [found.st_mtime_ns, found.st_size, found.st_ino]


@functools.cache
def report_imports() -> None:
    """From now on, if `agentserve dev` is listening."""
    if not (report := os.environ.get(VARIABLE)):
        return
    # Two edits of the same length within a second would share a cached compilation.
    sys.dont_write_bytecode = True
    reporter, get_code = _Reporter(report), SourceFileLoader.get_code

    # A finder would miss a file that is loaded by its path, and `sys.modules` one that fails.
    def reporting(self: SourceFileLoader, fullname: str) -> CodeType | None:
        reporter.note(self.path)
        return get_code(self, fullname)

    SourceFileLoader.get_code = reporting  # type: ignore[assignment]
    sys.meta_path.append(reporter)


class _Reporter:
    def __init__(self, report: str) -> None:
        self._report = report
        self._noted: set[tuple[str, bool]] = set()

    def note(self, path: str, missing: bool = False) -> None:
        path = os.path.abspath(path)
        is_installed = path.startswith(_NOT_THE_USERS) or "site-packages" in path or "dist-packages" in path
        if not is_installed and (path, missing) not in self._noted:
            self._noted.add((path, missing))
            line = json.dumps([path, None if missing else version_of(path)])
            with contextlib.suppress(OSError), open(self._report, "a") as report:
                report.write(line + "\n")

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """As the last finder it sees the imports that fail, and notes where their files could appear."""
        for folder in sys.path if path is None else path:
            stem = os.path.join(folder, name.rpartition(".")[2])
            for file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
                if not os.path.exists(file):
                    self.note(file, missing=True)
