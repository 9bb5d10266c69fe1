"""A miswritten use of the context fails the call, and the log says how to write it."""

import pytest

from agentserve import Agent, Context, Problem, SyncContext
from agentserve.testing import TestClient


async def write() -> str:
    return "a draft"


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda ctx: ctx.step("draft", write()), "without calling it"),
        (lambda ctx: ctx.step("draft", "its result"), "without calling it"),
        (lambda ctx: ctx.step(write, len), "A step is a name"),
        (lambda ctx: ctx.progress("working"), "Progress is given as"),
        (lambda ctx: ctx.progress(1, "working"), "Progress is given as"),
        (lambda ctx: ctx.progress(1, 2, {"at": 1}), "Progress is given as"),
        (lambda ctx: ctx.ask("Which?", ["a", "b"]), "the type of the answer"),
        (lambda ctx: ctx.call(write), "An agent URI is text, not function"),
    ],
)
def test_the_log_has_the_remedy(mistake, words, blocking, caplog):
    async def awaiting(ctx: Context) -> None:
        await mistake(ctx)

    def plain(ctx: SyncContext) -> None:
        mistake(ctx)

    with TestClient(Agent("a", skills=[plain if blocking else awaiting])) as client, pytest.raises(Problem):
        client.call("a")
    assert words in caplog.text
