"""An agent over a folder of Markdown and text files.

agentserve run examples/library.py                  # this project's docs
LIBRARY_DIR=~/notes agentserve run examples/library.py
"""

import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import webencodings
from pydantic import BaseModel, Field

from agentserve import Agent, Problem, SyncContext

SUFFIXES = {".md", ".markdown", ".txt", ".rst"}
LARGEST_FILE = 4 * 1024 * 1024


class Hit(BaseModel):
    doc: str
    heading: str
    excerpt: str
    score: float


class Indexed(BaseModel):
    documents: int
    sections: int
    skipped: dict[str, str] = Field(description="Why each file that was left out could not be read.")


class Section(BaseModel):
    heading: str
    text: str


class Shelf:
    """The folder, and a full-text index of its sections."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve(strict=True)
        self._lock = threading.Lock()
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute("CREATE VIRTUAL TABLE sections USING fts5(doc, heading, text, tokenize=porter)")

    def close(self) -> None:
        self._index.close()

    def names(self) -> list[str]:
        found = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*"))
        return sorted(name for name in found if self._locate(name))

    def text(self, doc: str) -> str:
        path = self._locate(doc)
        if path is None:
            raise Problem(404, f"The library has no document {doc!r}.")
        if path.stat().st_size > LARGEST_FILE:
            raise Problem(413, f"{doc} is larger than {LARGEST_FILE} bytes.")
        try:
            text = webencodings.decode(path.read_bytes(), "utf-8", "strict")[0]
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise Problem(415, f"{doc} is not UTF-8 text. Save it as UTF-8.")
        return re.sub(r"\r\n?", "\n", text)

    def sections(self, doc: str) -> list[Section]:
        found = [Section(heading=doc, text="")]
        in_code = False
        for line in self.text(doc).splitlines(keepends=True):
            in_code ^= line.startswith("```")
            if not in_code and (heading := re.match(r"#{1,6} +(.+)", line)):
                found.append(Section(heading=heading[1].strip(), text=""))
            else:
                found[-1].text += line
        return [section for section in found if section.text.strip()]

    def reindex(self, ctx: SyncContext | None = None) -> Indexed:
        names = self.names()
        rows: list[tuple[str, str, str]] = []
        skipped = {}
        for done, doc in enumerate(names, 1):
            try:
                rows += [(doc, section.heading, section.text) for section in self.sections(doc)]
            except (Problem, OSError) as error:
                skipped[doc] = error.detail if isinstance(error, Problem) else str(error.strerror)
            if ctx is not None:
                ctx.progress(done, len(names), doc)
        with self._lock, self._index:  # searches see the old index or the new one, never half
            self._index.execute("DELETE FROM sections")
            self._index.executemany("INSERT INTO sections VALUES (?, ?, ?)", rows)
        return Indexed(documents=len(names) - len(skipped), sections=len(rows), skipped=skipped)

    def search(self, query: str, limit: int) -> list[Hit]:
        # Quoted, the caller's words cannot be taken for the index's own operators.
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:32]) or '""'
        with self._lock:
            rows = self._index.execute(
                "SELECT doc, heading, snippet(sections, 2, '', '', '...', 24), -bm25(sections, 2, 4, 1) AS score"
                " FROM sections WHERE sections MATCH ? ORDER BY score DESC LIMIT ?",
                (words, limit),
            ).fetchall()
        return [
            Hit(doc=doc, heading=heading, excerpt=" ".join(excerpt.split()), score=round(score, 3))
            for doc, heading, excerpt, score in rows
        ]

    def _locate(self, doc: str) -> Path | None:
        """Links and `..` are followed first, so that nothing outside the folder can be named."""
        try:
            path = (self.folder / doc).resolve()
            hidden = any(part.startswith(".") for part in path.relative_to(self.folder).parts)
            return path if path.suffix.lower() in SUFFIXES and not hidden and path.is_file() else None
        except (ValueError, OSError, RuntimeError):
            return None


def open_shelf() -> Iterator[Shelf]:
    shelf = Shelf(Path(os.environ.get("LIBRARY_DIR") or Path(__file__).parents[1] / "docs").expanduser())
    try:
        shelf.reindex()
        yield shelf
    finally:
        shelf.close()


library = Agent(
    "library", version="1.0.0", description="Searches and reads a folder of documents.", lifespan=open_shelf
)


@library.skill(read_only=True, examples=[{"query": "tls certificate", "limit": 3}])
def search(query: str, limit: Annotated[int, Field(ge=1, le=100)] = 10, *, ctx: SyncContext) -> list[Hit]:
    """Find the sections that best match some words.

    Args:
        query: Words to look for, in any order.
        limit: The most hits to return.
    """
    shelf: Shelf = ctx.state
    return shelf.search(query, limit)


@library.skill(read_only=True)
def read(doc: str, ctx: SyncContext) -> Iterator[str]:
    """Stream a document, a paragraph at a time.

    Args:
        doc: Its path within the library, as `search` gives it.
    """
    yield from filter(None, re.split(r"(?<=\n\n)", ctx.state.text(doc)))


@library.skill(task=True, idempotent=True)
def index(ctx: SyncContext) -> Indexed:
    """Read the folder again, reporting progress."""
    shelf: Shelf = ctx.state
    return shelf.reindex(ctx)


@library.skill(read_only=True)
def look_up(topic: str, ctx: SyncContext) -> Section:
    """Return the section about a topic, asking which document is meant when several have one."""
    shelf: Shelf = ctx.state
    best = {hit.doc: hit for hit in reversed(shelf.search(topic, 5))}
    if not best:
        raise Problem(404, f"Nothing in the library is about {topic!r}.")
    docs = tuple(sorted(best))
    doc = docs[0] if len(docs) == 1 else ctx.ask("Which document do you mean?", Literal[docs])
    for section in shelf.sections(doc):
        if section.heading == best[doc].heading:
            return section
    raise Problem(409, f"{doc} has changed since it was indexed. Run `index` first.")


agents = [library]
