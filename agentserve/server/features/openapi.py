"""Each agent's OpenAPI document."""

from __future__ import annotations

import functools
from typing import Any

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.publications import Publication
from agentserve.server.features.documents import publish
from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    build = functools.partial(_openapi, runtime)
    publish(runtime, Publication("openapi", "application/json", build, "/openapi.json", link="openapi_url"))
    runtime.publisher.amendments.append(_announce)


def _openapi(runtime: Runtime, agent: CompiledAgent, addresses: Addresses) -> dict[str, Any]:
    from agentserve.descriptors.openapi import openapi

    return openapi(agent, addresses, runtime.dispatcher.operations.values())


def _announce(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    document["interactionModel"] = list(dict.fromkeys([*document.get("interactionModel", ()), "openapi"]))
