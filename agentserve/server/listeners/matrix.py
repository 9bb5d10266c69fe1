"""Matrix, through a homeserver."""

from __future__ import annotations

from typing import Any, cast

from agentserve.bridges.chat.skills import chat_skills, usual_chat_skill
from agentserve.client.net.trust import client_context
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.definition.catalog import CompiledAgent, CompiledSkill
from agentserve.core.principals import owner_of
from agentserve.core.problems import MissingExtra, SetupError
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.authentication import mechanisms
from agentserve.security.auth.matrix_senders import MatrixSender, sender_of
from agentserve.server.features.files import TaskFileUrls
from agentserve.server.runtime import Runtime
from agentserve.tasks.record import Task
from agentserve.transports.matrix.addresses import MatrixAccount

try:
    from agentserve.transports.matrix.listener import MatrixListener
    from agentserve.transports.matrix.rooms import Chat
except ImportError as error:
    raise MissingExtra("Matrix", "matrix", error) from None

_NEEDED = {
    "matrix": "--matrix, the homeserver's URL",
    "matrix_token": "the account's access token, in AGENTSERVE_MATRIX_TOKEN",
    "matrix_rooms": "--matrix-rooms, the rooms to answer in",
    "matrix_senders": "--matrix-senders, the users to answer",
}


def install(runtime: Runtime) -> None:
    settings = runtime.settings
    if missing := [words for name, words in _NEEDED.items() if not getattr(settings, name)]:
        raise SetupError(f"Serving over Matrix also needs {'; and '.join(missing)}.")
    assert settings.matrix and settings.matrix_token
    runtime.services["matrix"] = MatrixListener(
        runtime.dispatcher,
        runtime.site,
        MatrixAccount(settings.matrix, settings.matrix_token),
        client_context(settings.matrix_ca, setting="--matrix-ca") if settings.matrix_ca else None,
        settings.matrix_rooms,
        settings.matrix_senders,
        settings.lease,
        _chat(runtime),
    )
    runtime.publisher.amendments.append(_add_matrix)
    runtime.tasks.preparers.append(_give_to_sender)
    runtime.dispatcher.operation_stages.append(_with_sender)
    runtime.dispatcher.stages.insert(0, _with_sender)


def _chat(runtime: Runtime) -> Chat | None:
    if (skill := _chat_skill(runtime)) is None:
        return None
    from agentserve.bridges.matrix import MatrixChat

    runtime.notes.append(f"Plain messages in the Matrix rooms go to {skill}.")
    turns = cast(Any, runtime.services["conversations"])
    return MatrixChat(runtime.dispatcher, runtime.tasks, turns, skill, TaskFileUrls(runtime)).hear


def _chat_skill(runtime: Runtime) -> CompiledSkill | None:
    catalog, named = runtime.catalog, runtime.settings.matrix_chat
    chats = {f"{agent.key}/{skill.id}": skill for agent in catalog for skill in chat_skills(agent)}
    if named is not None:
        if named not in chats and named != "off":
            raise SetupError(f"--matrix-chat is one of {', '.join([*chats, 'off'])}, not {named!r}.")
        return chats.get(named)
    if len(chats) == 1:
        return next(iter(chats.values()))
    skill = usual_chat_skill(catalog.default_agent) if catalog.default_agent else None
    if chats and skill is None:
        runtime.notes.append("Plain Matrix messages get no reply until --matrix-chat names a chat skill.")
    return skill


def _with_sender(_: object, handler: Handler) -> Handler:
    """Lets an operation or a turn find what belongs to a sender that shows no credentials."""

    async def standing_in(call: Call, emit: Emit) -> Event:
        call.stand_in = sender_of(call)
        return await handler(call, emit)

    return standing_in


async def _give_to_sender(call: Call, task: Task) -> None:
    if (sender := sender_of(call)) is not None:
        task.owner = owner_of(sender)


def _add_matrix(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    if addresses.matrix is None:
        return
    document["transport"] = document.get("transport", {}) | {"matrix": addresses.matrix}
    kinds = mechanisms([agent.gate, *(skill.gate for skill in agent.skills.values())])
    # Only listed senders are heard, whatever else the agent asks for.
    usable = [MatrixSender.kind, *(kind for kind in kinds if kind in ("jwt", "api-key", "custom"))]
    ways = document.setdefault("x-agentserve", {}).setdefault("authentication", {})
    ways["matrix"] = {"mechanisms": usable, "in": ["frame-meta"]}
