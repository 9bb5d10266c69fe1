"""What a command prints, and the code that it exits with."""

from __future__ import annotations

import asyncio
import contextlib
import json
import sys
from collections.abc import Coroutine, Iterator
from typing import Annotated, Any, TypeVar

import typer

from agentserve.client.errors import ConsentRefused, DependencyError, InvalidUri, ResolutionError
from agentserve.core.problems import Problem, SetupError

T = TypeVar("T")

REFUSED, USAGE, UNREACHABLE, INTERRUPTED = 1, 2, 3, 130

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


@contextlib.contextmanager
def as_usage() -> Iterator[None]:
    """A fault in what was typed has its own exit code: nothing has been sent."""
    try:
        yield
    except (Problem, SetupError, ValueError) as error:
        print(f"error: {printable(getattr(error, 'detail', error))}", file=sys.stderr)
        raise typer.Exit(USAGE) from None


def run(work: Coroutine[Any, Any, T], as_json: bool = False) -> T:
    """Run a command's work. A Problem goes to stderr, and ends the command with its exit code."""
    try:
        return asyncio.run(work)
    except Problem as problem:
        raise _failure(problem, as_json) from None
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def _exit_code(problem: Problem) -> int:
    if isinstance(problem, InvalidUri):
        return USAGE
    if isinstance(problem, ConsentRefused | DependencyError):
        return REFUSED
    return UNREACHABLE if isinstance(problem, ResolutionError) or problem.code == "unreachable" else REFUSED


def printable(text: object) -> str:
    """A stranger's text, with whatever would steer a terminal shown as an escape."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def print_json(value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    joined = text.replace("\n", "")
    print(text if printable(joined) == joined else json.dumps(value, indent=2))


def _is_news(fault: dict[str, Any], problem: Problem) -> bool:
    """A problem's detail already quotes its first faults."""
    pointer, detail = fault.get("pointer"), fault.get("detail")
    return (f"{pointer}: {detail}" if pointer else str(detail)) not in problem.detail


def _failure(problem: Problem, as_json: bool) -> typer.Exit:
    if as_json:
        print(json.dumps(problem.to_dict(), default=str), file=sys.stderr)
    else:
        print(f"error: {printable(problem)}", file=sys.stderr)
        listed = problem.extensions.get("errors")
        for fault in listed if isinstance(listed, list) else ():
            if isinstance(fault, dict) and _is_news(fault, problem):
                print(printable(f"  {fault.get('pointer') or '/'}: {fault.get('detail')}"), file=sys.stderr)
    return typer.Exit(_exit_code(problem))
