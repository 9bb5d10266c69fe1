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


# By setting.
_PROTOCOLS: dict[str, _Protocol] = {
    "ag_ui": _Protocol("ag_ui.routes", "ag-ui", "AG-UI is at /-/ag-ui/{agent}."),
    "vercel": _Protocol("vercel.routes", None, "The AI SDK's useChat is served at /-/vercel/{agent}."),
    "openai": _Protocol("openai.routes", "openai", "OpenAI clients take /-/openai/v1 as their base URL."),
}


def install(runtime: Runtime) -> None:
    """With no chat skill nothing is imported, so that `agentserve dev` reloads as fast as without."""
    if not any(skill.signature.message_name for skill in runtime.catalog.skills()):
        return
    runtime.services["chat"] = Following(runtime.dispatcher, runtime.tasks)
    declare_lookups(runtime.dispatcher, cast(TurnQueue, runtime.services["conversations"]))
    for setting, protocol in _PROTOCOLS.items():
        if getattr(runtime.settings, setting):
            try:
                module = importlib.import_module(f"agentserve.bridges.chat.{protocol.module}")
            except ImportError as error:
                if protocol.extra is None:
                    raise
                raise MissingExtra(f"--{protocol.extra}", protocol.extra, error) from None
            module.mount(runtime.http)
            runtime.notes.append(protocol.note)
