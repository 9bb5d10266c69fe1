"""The flags that choose a fleet's devices, and a broadcast in a shell."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Annotated

import typer

from agentserve.cli.terminal import Item, Terminal
from agentserve.client.fleet import DeviceReply
from agentserve.core.problems import Problem

Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="One device of a fleet, through its broker.")
]
Labels = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only devices with this label; repeat for more.")
]

# A broker may hide what its rules forbid, without a word.
NONE_LISTED = (
    "The broker lists no such devices. Check the agent's name, any labels, "
    "and that this login may read agents/-/devices/+."
)

_NEEDS = {"wait_for_device": "device", "no_wait": "device", "ttl": "no_wait", "label": "all"}
_EXCLUDES = {
    "all": ("device", "detach", "answer", "save_files"),
    "no_wait": ("wait_for_device", "detach", "answer", "save_files"),
}


def check_flags(**given: object) -> None:
    """Those of `call`. Raises ValueError."""
    for name, needed in _NEEDS.items():
        if given[name] and not given[needed]:
            raise ValueError(f"--{name} needs --{needed}.".replace("_", "-"))
    for name, others in _EXCLUDES.items():
        for other in others:
            if given[name] and given[other]:
                raise ValueError(f"--{name} cannot go with --{other}.".replace("_", "-"))


def refuse_uploads(params: Mapping[str, object]) -> None:
    for name, value in params.items():
        if any(isinstance(item, Path) for item in (value if isinstance(value, list) else [value])):
            raise ValueError(f"--all cannot upload {name}, since each device stores its own files.")


async def show_replies(replies: AsyncGenerator[DeviceReply, None], terminal: Terminal) -> None:
    """Raises a Problem after the last, unless there were devices and each had a result."""
    count = failures = 0
    async with contextlib.aclosing(replies):
        async for reply in replies:
            count += 1
            failures += reply.problem is not None
            item: Item = {"device": reply.device} | ({"task": reply.task} if reply.task else {})
            item |= {"problem": reply.problem.to_dict()} if reply.problem else {"result": reply.result}
            terminal.show_line(item, _line)
    if not count:
        raise Problem(404, f"Nothing was sent. {NONE_LISTED}", code="device-not-found")
    if failures:
        raise Problem.of("bad-gateway", f"{failures} of {count} devices gave no result.")


def _line(item: Item) -> str:
    if "problem" in item:
        return f"{item['device']}  error: {item['problem']['code']}: {item['problem'].get('detail', '')}"
    return f"{item['device']}  {json.dumps(item['result'], ensure_ascii=False)}"
