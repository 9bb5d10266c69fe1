"""Matrix, through a homeserver."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from agentserve.client.trust import client_context
from agentserve.core.calls import Call
from agentserve.core.catalog import CompiledAgent
from agentserve.core.extras import MissingExtra
from agentserve.core.problems import SetupError
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.authentication import mechanisms
from agentserve.security.matrix_senders import MatrixSender, for_senders_too, sender_of, user_id
from agentserve.server.setting_types import Several
from agentserve.tasks.record import Task, owner_of
from agentserve.transports.matrix.accounts import MatrixAccount, access_token, homeserver_url
from agentserve.transports.matrix.addresses import room_name

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime

_NEEDED = {
    "matrix": "--matrix, the homeserver's URL",
    "matrix_token": "the account's access token, in AGENTSERVE_MATRIX_TOKEN",
    "matrix_rooms": "--matrix-rooms, the rooms to answer in",
    "matrix_senders": "--matrix-senders, the users to answer",
}


class MatrixSettings(BaseModel):
    matrix: Annotated[str | None, AfterValidator(lambda url: url and homeserver_url(url))] = Field(
        None, description="URL of the Matrix homeserver to answer through."
    )
    matrix_token: Annotated[str | None, AfterValidator(lambda text: text and access_token(text))] = Field(
        None, repr=False, description="Access token of the server's Matrix account. Prefer the variable."
    )
    matrix_rooms: Annotated[Several, AfterValidator(lambda names: tuple(map(room_name, names)))] = Field(
        (), description="Ids or aliases of the Matrix rooms to join and answer in."
    )
    matrix_senders: Annotated[Several, AfterValidator(lambda names: tuple(map(user_id, names)))] = Field(
        (), description="The Matrix users whose requests are answered."
    )
    matrix_ca: Path | None = Field(None, description="PEM file of a CA that the homeserver is checked by.")


def install(runtime: Runtime) -> None:
    settings = runtime.settings
    # An account alone serves nothing: it is for this server's own calls to agent+matrix://.
    if not runtime.listening or not (settings.matrix_rooms or settings.matrix_senders):
        if runtime.listening and settings.matrix:
            runtime.notes.append("Matrix is not served. Name --matrix-rooms and --matrix-senders.")
        return
    if missing := [words for name, words in _NEEDED.items() if not getattr(settings, name)]:
        raise SetupError(f"Serving over Matrix also needs {'; and '.join(missing)}.")
    try:
        from agentserve.transports.matrix.listener import MatrixListener
    except ImportError as error:
        raise MissingExtra("Matrix", "matrix", error) from None
    assert settings.matrix and settings.matrix_token
    runtime.services["matrix"] = MatrixListener(
        runtime.dispatcher,
        runtime.site,
        MatrixAccount(settings.matrix, settings.matrix_token),
        client_context(settings.matrix_ca, setting="--matrix-ca") if settings.matrix_ca else None,
        settings.matrix_rooms,
        settings.matrix_senders,
        settings.lease,
    )
    runtime.publisher.amendments.append(_add_matrix)
    runtime.tasks.preparers.append(_give_to_sender)
    operations = runtime.dispatcher.operations
    operations |= {op: for_senders_too(run) for op, run in operations.items() if op.startswith("task.")}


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
