"""Chat skills for the front ends that people already use."""

from __future__ import annotations

import importlib
from typing import NamedTuple, cast

from agentserve.bridges.chat.following import Following
from agentserve.bridges.chat.lookup import declare_lookups
from agentserve.conversations.queue import TurnQueue
from agentserve.core.problems import MissingExtra
from agentserve.server.runtime import Runtime


class _Protocol(NamedTuple):
    module: str  # in `bridges.chat`, with a `mount(app)`
    extra: str | None
    note: str
    stores: bool = False  # its `mount` also takes the task engine and the queue of turns


# By setting.
_PROTOCOLS: dict[str, _Protocol] = {
    "ag_ui": _Protocol(
        "ag_ui.routes", "ag-ui", "Chat pages built on AG-UI take /-/ag-ui/{agent} as their URL."
    ),
    "vercel": _Protocol(
        "vercel.routes", None, "Chat pages built with Vercel's AI SDK take /-/vercel/{agent} as their API."
    ),
    "openai": _Protocol(
        "openai.routes", "openai", "OpenAI clients take /-/openai/v1 as their base URL.", stores=True
    ),
}


def install(runtime: Runtime) -> None:
    """With no chat skill nothing is imported, so that `agentserve dev` reloads as fast as without."""
    if not any(skill.signature.message_name for skill in runtime.catalog.skills()):
        return
    runtime.services["chat"] = Following(runtime.dispatcher, runtime.tasks)
    turns = cast(TurnQueue, runtime.services["conversations"])
    declare_lookups(runtime.dispatcher, turns)
    for setting, protocol in _PROTOCOLS.items():
        if getattr(runtime.settings, setting):
            try:
                module = importlib.import_module(f"agentserve.bridges.chat.{protocol.module}")
            except ImportError as error:
                if protocol.extra is None:
                    raise
                raise MissingExtra(f"--{protocol.extra}", protocol.extra, error) from None
            module.mount(runtime.http, *([runtime.tasks, turns] if protocol.stores else []))
            runtime.notes.append(protocol.note)
