"""The pages of the manual, and their code blocks. CONTRIBUTING.md says how each kind of block is run."""

import re
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from agentserve import Agent
from agentserve.core.definition.skills import marked_members
from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
_FENCED = re.compile(r"^(?:( *)<!-- (.*) -->\n)?( *)```(.*)\n((?s:.*?))^\3```$", re.MULTILINE)
_NOTE = re.compile(r"(file:|tested in|not run:) (\S.*)")


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str
    note: str  # the comment on the line before it

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    def noted(self, kind):
        """What follows `file:`, `tested in` or `not run:`, if that begins the note."""
        found = _NOTE.fullmatch(self.note)
        return found[2] if found and found[1] == kind else None


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def blocks(page):
    text = page.read_text()
    return [
        Block(
            page,
            text.count("\n", 0, found.start(4)) + 1,
            found[4],
            re.sub(rf"(?m)^{found[3]}", "", found[5]),
            found[2] or "",
        )
        for found in _FENCED.finditer(text)
    ]


def prose(page):
    return _FENCED.sub("", page.read_text())


def examples(page, test_file):
    """The code of the blocks that a page under docs/ leaves to that file of tests."""
    test = str(Path(test_file).relative_to(ROOT))
    found = [
        block.code for block in blocks((ROOT / "docs" / page).resolve()) if block.noted("tested in") == test
    ]
    assert found, f"{page} leaves no block to {test}"
    return found


def defined(code):
    """The module that an example's code makes."""
    module = ModuleType("example")
    exec(code, vars(module))
    return module


def agents_of(module):
    agents = [value for value in vars(module).values() if isinstance(value, Agent) and value.offered]
    return [*agents, Agent("example", skills=[module])] if any(marked_members(module)) else agents
