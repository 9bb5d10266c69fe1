"""An agent over a folder of Markdown and text files.

agentserve run examples/library.py                  # this project's docs
LIBRARY_DIR=~/notes agentserve run examples/library.py
LIBRARY_MODEL=PROVIDER:NAME agentserve run examples/library.py

With the `pydantic-ai` extra it also has `chat`, which is answered by that model, or else by an offline stand-in.
"""

import json
import os
import re
import sqlite3
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import webencodings
from pydantic import BaseModel, Field

from agentserve import Agent, Problem, SetupError, SyncContext, chat

SUFFIXES = {".md", ".markdown", ".txt", ".rst"}
LARGEST_FILE = 4 * 1024 * 1024
LONGEST_READING = 20_000  # characters that a model is given at once
MODEL = os.environ.get("LIBRARY_MODEL")
STAND_IN = "an offline stand-in for a model, which quotes the best match"
FILLER = re.compile(r"\b(an?|are|can|do|does|how|i|in|is|me|my|of|the|to|what|when|where|which|why)\b", re.I)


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
        print(about_chat, file=sys.stderr)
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


def librarian() -> Any:
    """An ordinary pydantic-ai agent. That is imported here, so that the skills above do without it."""
    import pydantic_ai
    from pydantic_ai.models.function import FunctionModel

    agent = pydantic_ai.Agent(
        MODEL or FunctionModel(stream_function=stand_in, model_name="stand-in"),
        deps_type=Shelf,
        description=f"Answer questions from the documents, using {MODEL or STAND_IN}.",
        instructions="Search the library, read what fits, and answer from that alone. Name your sources.",
        retries=3,
    )

    @agent.tool
    def search(run: pydantic_ai.RunContext[Shelf], query: str) -> list[dict[str, Any]]:
        """Find the sections that best match some words."""
        return [hit.model_dump() for hit in run.deps.search(query, 5)]

    @agent.tool
    def read(run: pydantic_ai.RunContext[Shelf], doc: str, heading: str) -> dict[str, str]:
        """Read a section, by the `doc` and `heading` that `search` gave."""
        try:
            sections = run.deps.sections(doc)
        except Problem as problem:
            raise pydantic_ai.ModelRetry(problem.detail) from None
        if not (text := "".join(section.text for section in sections if section.heading == heading)):
            raise pydantic_ai.ModelRetry(f"{doc} has no section {heading!r}.")
        return {"doc": doc, "heading": heading, "text": text.strip()[:LONGEST_READING]}

    return agent


async def stand_in(messages: list[Any], _: object) -> AsyncIterator[Any]:
    """Does what a model would: it searches for the user's words, reads the best hit, and answers."""
    from pydantic_ai.messages import ToolReturnPart, UserPromptPart
    from pydantic_ai.models.function import DeltaToolCall

    match messages[-1].parts[-1]:
        case UserPromptPart(content=said):
            words = said if isinstance(said, str) else " ".join(one for one in said if isinstance(one, str))
            query = " ".join(FILLER.sub("", words).split())
            yield {0: DeltaToolCall("search", json.dumps({"query": query}))}
            return
        case ToolReturnPart(tool_name="search", content=[best, *_]):
            yield {0: DeltaToolCall("read", json.dumps({"doc": best["doc"], "heading": best["heading"]}))}
            return
        case ToolReturnPart(tool_name="search"):
            answer = "Nothing in the library has those words."
        case ToolReturnPart(content={"doc": doc, "heading": heading, "text": text}):
            answer = f'From {doc}, under "{heading}":\n\n{text}'
        case failed:
            answer = f"{failed.content} Run `index` if the folder has changed."
    for line in f"{answer}\n\n(This is {STAND_IN}.)".splitlines(keepends=True):
        yield line


try:
    library.skill(chat(librarian(), context=lambda ctx: ctx.state))
except (ImportError, SetupError) as error:
    if MODEL:
        raise
    about_chat = f"The library has no `chat`, which needs agentserve's `pydantic-ai` extra: {error}"
else:
    about_chat = f"The library's `chat` uses {MODEL or STAND_IN}."

agents = [library]
