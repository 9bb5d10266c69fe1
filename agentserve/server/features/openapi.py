"""Each agent's OpenAPI document."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.publications import Publication
from agentserve.server.features.documents import publish

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    publication = Publication("openapi", "application/json", _openapi, "/openapi.json", link="openapi_url")
    publish(runtime, publication)
    runtime.publisher.amendments.append(_announce)


def _openapi(agent: CompiledAgent, addresses: Addresses) -> dict[str, Any]:
    from agentserve.descriptors.openapi import openapi

    return openapi(agent, addresses)


def _announce(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    document["interactionModel"] = list(dict.fromkeys([*document.get("interactionModel", ()), "openapi"]))
