"""A turn that no later request can find: all of Chat Completions, and Responses with `store=false`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from agentserve.bridges.chat import events
from agentserve.bridges.chat.events import ChatEvent, Send
from agentserve.bridges.chat.openai.exchange import OpenAiRequest
from agentserve.bridges.chat.turns import Turn
from agentserve.core.messages import Message
from agentserve.core.problems import Problem


async def begin_unstored(
    request: OpenAiRequest,
    message: Message,
    history: Sequence[Message],
    params: Mapping[str, Any],
    can_restart: bool = True,
) -> Turn:
    """`can_restart` says that what was sent can be made void."""
    request.running = _Unstored(await request.begin_unstored(message, history, params), can_restart)
    return request.running


class _Unstored(Turn):
    """Whatever ends its stream stops it, since nobody could answer it or read the rest."""

    def __init__(self, inner: Turn, can_restart: bool) -> None:
        self._can_restart = can_restart
        self._inner = inner

    @property
    def started(self) -> bool:
        return self._inner.started

    async def follow(self, send: Send) -> None:
        ending: events.Ending | None = None

        async def pass_on(event: ChatEvent) -> None:
            nonlocal ending
            if ending is not None:
                return
            if type(event) is events.TextDelta:
                await send(event)
            elif isinstance(event, events.Ending):
                ending = event
            elif isinstance(event, events.Restarted) and not self._can_restart:
                detail = "The agent began its reply again, and this stream cannot take back what it has sent."
                ending = events.Failed(Problem.of("interrupted", detail))
                await self.stop()
            elif isinstance(event, events.Waiting):
                # It would wait for longer than a client does, whose retry would ask again.
                ending = events.Failed(Problem.of("input-required", event.text))
                await self.stop()
            else:
                await send(event)

        await self._inner.follow(pass_on)
        match ending:
            case events.Asked(question, usage):
                await self.stop()
                await send(events.Failed(_cannot_ask(f"asks {question.text[:200]!r}"), usage))
            case events.Failed(problem, usage, ongoing=True):
                await self.stop()
                detail = (
                    "The reply was cut off, and its turn is stopped. " + problem.detail.partition(". ")[0]
                )
                await send(events.Failed(Problem(problem.status, detail, code=problem.code), usage))
            case events.Failed(Problem(code="input-required") as problem, usage):
                match problem.extensions:
                    case {"question": {"text": str(text)}}:
                        reworded = _cannot_ask(f"asks {text[:200]!r}")
                    case _:
                        reworded = _cannot_ask("has to wait for somebody")
                reworded.instance = problem.instance
                await send(events.Failed(reworded, usage))
            case None:
                await self.stop()
            case _:
                await send(ending)

    async def stop(self) -> None:
        with contextlib.suppress(Problem):  # the client is told why its stream ended, and not of this
            await self._inner.stop()


def _cannot_ask(what: str) -> Problem:
    return Problem.of(
        "input-required",
        f"The agent {what}, and a request that is not stored cannot be answered, so the turn has ended. "
        "Use the Responses API, without store=false.",
    )
