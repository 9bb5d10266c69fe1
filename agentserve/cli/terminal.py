"""A call's progress, questions and output in a shell. Only results go to stdout."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from agentserve.cli.arguments import value_of
from agentserve.cli.output import print_json, printable
from agentserve.cli.stdin import Stdin
from agentserve.client.calls import payloads
from agentserve.client.options import Options
from agentserve.core.outbound.options import Approval, Progress, Question
from agentserve.core.problems import Problem

if TYPE_CHECKING:
    import rich.progress

Answers = Annotated[
    list[str] | None, typer.Option("--answer", help="The answer to the next question; repeat for more.")
]
Raw = Annotated[bool, typer.Option("--raw", help="Print text as it is, and not as JSON.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")]
Limit = Annotated[int, typer.Option(min=0, help="The most to list; 0 lists all.")]
Owner = Annotated[
    str | None, typer.Option(metavar="SUBJECT", help="Whose to list, or * for everyone's. For operators.")
]
IdempotencyKey = Annotated[str | None, typer.Option(help="A repeat gets the first outcome.")]
Item = dict[str, Any]

_YES_OR_NO = {"y": True, "yes": True, "n": False, "no": False}
_BROKEN_PIPE = 141  # as if by SIGPIPE


def none_listed(things: str, owner: str | None) -> str:
    """What to say of an empty list that takes `--owner`."""
    hint = " An operator sees everyone's with --owner '*'." if owner is None else ""
    return f"There are no such {things}.{hint}"


class Terminal:
    def __init__(
        self, stdin: Stdin, as_json: bool, raw: bool = False, quiet: bool = False, answers: Sequence[str] = ()
    ) -> None:
        self.task: str | None = None
        self.reads_answers = True  # unless standard input has another use
        self._stdin = stdin
        self._as_json = as_json
        self._raw = raw
        self._quiet = quiet
        self._answers = list(answers)
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._clear_bar()
        ended = isinstance(error, Problem) and error.code not in ("timeout", "input-required", "unreachable")
        if error is not None and self.task is not None and not ended:
            self.note(f"Task {self.task} may still be running: see `agentserve tasks`.")

    @property
    def callbacks(self) -> Options:
        return {
            "on_progress": None if self._quiet else self._show_progress,
            "on_ask": self._ask,
            "on_approval": self._note_approval,
            "on_task": self._note_task,
            "on_restart": lambda: self.note("The task restarted, and its output starts again."),
        }

    async def can_answer(self, surely: bool) -> bool:
        """A pipe that is still empty may bring answers later, but not `surely`."""
        if self._answers:
            return True
        if not self.reads_answers:
            return False
        return self._stdin.is_terminal or bool(await self._stdin.peek()) or not (surely or self._stdin.ended)

    def show(self, value: Any, one_line: bool = False) -> None:
        if sys.stdout.isatty():
            self._clear_bar()
        if not self._raw or sys.stdout.isatty():
            value = payloads.as_json(value)
        with until_the_reader_leaves():
            if isinstance(value, bytes):
                sys.stdout.buffer.write(value)
            elif self._raw and isinstance(value, str):
                _print_raw(value)
            elif one_line or self._as_json:
                text = json.dumps(value, ensure_ascii=False)
                print(text if printable(text) == text else json.dumps(value))
            else:
                print_json(value)
            sys.stdout.flush()

    def confirm(self, record: Item | None, done: str) -> None:
        """A caller who acts on another's task by a scope is not given its record."""
        if record is None and not self._as_json:
            self.note(done)
        else:
            self.show(record)

    async def show_each(
        self, items: AsyncGenerator[Item, None], line: Callable[[Item], str], limit: int, if_none: str
    ) -> None:
        """A line for each, or JSON. A `limit` of 0 is none."""
        count = 0
        async with contextlib.aclosing(items):
            async for item in items:
                if count == limit != 0:
                    self.note(f"There are more than {limit}. Raise --limit.")
                    return
                count += 1
                self.show_line(item, line)
        if not count:
            self.note(if_none)

    def show_line(self, item: Item, line: Callable[[Item], str]) -> None:
        if self._as_json:
            return self.show(item)
        with until_the_reader_leaves():
            print(printable(line(item).rstrip()), flush=True)

    def note(self, text: str, event: str = "note") -> None:
        if not self._quiet:
            self._clear_bar()
            print(
                json.dumps({"event": event, "data": text}) if self._as_json else printable(text),
                file=sys.stderr,
            )

    @contextlib.contextmanager
    def transfer(self) -> Iterator[Callable[[Progress], None] | None]:
        """Gives the `on_progress` for one file. There is a bar only at a terminal."""
        self._clear_bar()
        if self._quiet or self._as_json or not sys.stderr.isatty():
            yield None
            return
        bar = _started_bar(counts_bytes=True)

        def report(progress: Progress) -> None:
            name = printable(progress.message or "")[:60]
            bar.update(bar.task_ids[0], completed=progress.done, total=progress.total, description=name)

        try:
            yield report
        finally:
            bar.stop()

    def note_conversation(self, conversation: str) -> None:
        self.note(conversation if self._as_json else f"conversation {conversation}", "conversation")

    def _note_task(self, task: str) -> None:
        self.task = task
        self.note(task if self._as_json else f"task {task}", "task")

    def _note_approval(self, question: Approval) -> None:
        self.note(f"Waiting for another caller with the scope {question.scope}: {question.text}", "approval")

    def _show_progress(self, progress: Progress) -> None:
        done, total, message = progress.done, progress.total, printable(progress.message or "")
        numbers = all(isinstance(one, int | float) and abs(one) < 2**53 for one in (done, total or 0))
        if self._as_json:
            data = {"done": done, "total": total, "message": progress.message}
            print(json.dumps({"event": "progress", "data": data}), file=sys.stderr)
        elif not (numbers and sys.stderr.isatty()):
            self.note(f"[{done}{'' if total is None else f'/{total}'}] {message}".rstrip())
        else:
            bar = self._bar = self._bar or _started_bar()
            bar.update(bar.task_ids[0], completed=done, total=total, description=message, refresh=True)

    async def _ask(self, question: Question) -> Any:
        self._clear_bar()
        if question.refusal is not None:
            print(printable(question.refusal.detail), file=sys.stderr)
        text = self._answers.pop(0) if self._answers else None
        if text is None and self.reads_answers and not (self._stdin.ended and question.refusal):
            prompt = printable(f"{question.text}{_hint(question.schema)} ")
            print(prompt, end="" if self._stdin.is_terminal else "\n", file=sys.stderr, flush=True)
            text = await self._stdin.line()
        if text is None:
            detail = f"The skill asks {question.text!r}, and nobody answered. Pass --answer."
            raise question.refusal or Problem.of("input-required", detail)
        return answer_of(text, question.schema)

    def _clear_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


@contextlib.contextmanager
def until_the_reader_leaves() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as after `| head`; leaving cancels the call
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(_BROKEN_PIPE) from None


def _print_raw(text: str) -> None:
    try:
        print("\n".join(map(printable, text.split("\n"))) if sys.stdout.isatty() else text)
    except UnicodeEncodeError:  # the work is done, so a narrow locale must not cost its result
        sys.stdout.buffer.write(text.encode() + b"\n")


def answer_of(text: str, schema: Any) -> Any:
    if _is_yes_or_no(schema) and text.strip().lower() in _YES_OR_NO:
        return _YES_OR_NO[text.strip().lower()]
    word, _, note = text.partition(",")
    if _takes_note(schema) and word.strip().lower() in _YES_OR_NO:
        return {"approved": _YES_OR_NO[word.strip().lower()], "note": note.strip() or None}
    return value_of(text, schema)


def _takes_note(schema: Any) -> bool:
    """Whether it is an approval's, and not merely of that shape."""
    return _is_yes_or_no(schema) and all(f'"{name}"' in json.dumps(schema) for name in ("approved", "note"))


def _is_yes_or_no(schema: Any) -> bool:
    """An approval takes a boolean, or an object with a note."""
    if not isinstance(schema, dict):
        return False
    forms = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else [schema]
    kinds = [
        form.get("type", "object" if "$ref" in form else None) for form in forms if isinstance(form, dict)
    ]
    return kinds in (["boolean"], ["boolean", "object"])


def _hint(schema: Any) -> str:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(schema.get("enum"), list):
        return f" [{'/'.join(map(str, schema['enum']))}]"
    if isinstance(schema.get("properties"), dict):
        return f" [JSON with {', '.join(schema['properties'])}]"
    if _takes_note(schema):
        return " [y/n, optional note]"
    kind = schema.get("type", "string")
    return " [y/n]" if _is_yes_or_no(schema) else "" if kind == "string" else f" [{kind}]"


def _started_bar(counts_bytes: bool = False) -> rich.progress.Progress:
    from rich import console, progress

    bar = progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        *([progress.DownloadColumn(), progress.TransferSpeedColumn()] if counts_bytes else []),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=None)
    bar.start()
    return bar
