"""Decides what an AG-UI run is: a new message, an answer, or a turn to follow again."""

from __future__ import annotations

from ag_ui import core

from agentserve.bridges.chat import events
from agentserve.bridges.chat.ag_ui.encoder import Encoder
from agentserve.bridges.chat.ag_ui.messages import messages_of
from agentserve.bridges.chat.endpoint import ChatEndpoint, begin_turn, last_of_user
from agentserve.bridges.chat.request import ChatRequest
from agentserve.bridges.chat.turns import Turn
from agentserve.core.problems import Problem
from agentserve.transports.http.app import HttpApp


def mount(app: HttpApp) -> None:
    ChatEndpoint(app, "ag-ui", _run)


async def _run(request: ChatRequest) -> tuple[Turn, Encoder]:
    run = await request.read(core.RunAgentInput)
    index = last_of_user(run.messages)
    if len(run.resume or ()) > 1:
        raise Problem.of("invalid-input", "A turn asks one question at a time, so resume takes one entry.")
    for entry in run.resume or ():
        if entry.status == "resolved":
            turn = await request.asking(run.thread_id, entry.interrupt_id)
            asked = await turn.question()
            await turn.answer(entry.interrupt_id, entry.payload)
            if again := asked is None or asked.id != entry.interrupt_id:
                turn.after = None  # the client has lost a stream, and may have some of what followed
            return turn, Encoder(run, again)
        if (asking := await request.under_way(run.thread_id)) and asking.owns(entry.interrupt_id):
            await asking.stop()
        if index < len(run.messages) - 1:  # or else the user has written something else instead
            return _Abandoned(), Encoder(run)
    extras = run.forwarded_props if isinstance(run.forwarded_props, dict) else {}
    (message,), history = messages_of([run.messages[index]]), messages_of(run.messages[:index])
    turn = await begin_turn(
        request, run.thread_id, message, history, extras, extras.get("regenerate") is True
    )
    return turn, Encoder(run, turn.repeated or index < len(run.messages) - 1)


class _Abandoned(Turn):
    """The client takes no other message until a run has closed its question, even one that has expired."""

    async def follow(self, send: events.Send) -> None:
        await send(events.Begun(""))
        await send(events.Stopped())

    async def stop(self) -> None:
        pass
