"""The AgentCard, AX, OpenAPI and .proto documents, and the way in which any feature publishes one of its own."""

from __future__ import annotations

import functools
from typing import Any

from agentserve.core.definition.catalog import Catalog, CompiledAgent
from agentserve.core.problems import DefinitionError
from agentserve.descriptors import agentcard, exchange
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.descriptor import without_empty
from agentserve.descriptors.publications import Publication
from agentserve.server.features.signing import signatures
from agentserve.server.runtime import Runtime


def publish(runtime: Runtime, publication: Publication) -> None:
    """Make a document an operation, give it its routes, and have `agentserve export` write it."""
    runtime.dispatcher.declare(runtime.publications.add(publication))


def install(runtime: Runtime) -> None:
    _check_cards(runtime.catalog)
    runtime.publisher.amendments.append(_add_catalogue_facts)
    if not runtime.settings.no_grpc:
        publish(runtime, Publication("proto", "text/plain; charset=utf-8", _proto, "/agent.proto"))
    _publish_agentcard(runtime)
    _publish_exchange(runtime)
    _publish_openapi(runtime)


def _proto(agent: CompiledAgent, addresses: Addresses) -> str:
    from agentserve.descriptors.proto.text import proto

    return proto(agent, addresses)


def _check_cards(catalog: Catalog) -> None:
    owners: dict[str, str] = {}
    for agent in catalog.every_version:
        agentcard.check_options(agent)
        if (given := agent.definition.agent_id) and owners.setdefault(given, agent.key) != agent.key:
            raise DefinitionError(
                f"Agents {owners[given]!r} and {agent.key!r} have the same agent_id. Give each its own."
            )


def _add_catalogue_facts(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    if facts := agentcard.catalogue_facts(agent):
        document["x-agentserve"] = document.get("x-agentserve", {}) | facts


def _publish_agentcard(runtime: Runtime) -> None:
    async def build(agent: CompiledAgent, addresses: Addresses) -> dict[str, Any]:
        # An agent's versions are one identity.
        given = (one.definition.agent_id for one in (agent, *reversed(agent.versions)))
        agent_id = next(filter(None, given), None) or await runtime.tasks.setdefault(
            f"agent-id:{agent.key}", agentcard.new_ulid()
        )
        links = runtime.publications.links(agent, addresses)
        links.pop("agentcard_url", None)
        return agentcard.agentcard(agent, addresses, agent_id, links, runtime.settings.client_ca is not None)

    card = Publication(
        "agentcard",
        agentcard.MEDIA_TYPE,
        build,
        path=agentcard.PATH,
        root_path=agentcard.PATH,
        max_age=agentcard.MAX_AGE,
        link="agentcard_url",
    )
    publish(runtime, card)


def _publish_exchange(runtime: Runtime) -> None:
    settings = runtime.settings
    limits = {
        "rate_limit": None if settings.rate_limit == "off" else settings.rate_limit,
        "max_concurrency": settings.max_calls * settings.workers,
        "max_message_bytes": settings.max_message,
        "timeout_seconds": settings.timeout,
    }
    builder = exchange.AxDocument(
        runtime.publications,
        signatures(runtime),
        None if settings.hide_limits else without_empty(limits),
        mutual_tls=settings.client_ca is not None,
        callbacks=bool(settings.webhook_origins),
    )
    document = Publication(
        "agent-exchange",
        exchange.MEDIA_TYPE,
        builder.of_agent,
        path=exchange.PATH,
        root_path=exchange.PATH,
        of_server=builder.of_server,
        public_only=True,
        stamp=builder.stamp,
    )
    publish(runtime, document)


def _publish_openapi(runtime: Runtime) -> None:
    build = functools.partial(_openapi, runtime)
    publish(runtime, Publication("openapi", "application/json", build, "/openapi.json", link="openapi_url"))
    runtime.publisher.amendments.append(_announce_openapi)


def _openapi(runtime: Runtime, agent: CompiledAgent, addresses: Addresses) -> dict[str, Any]:
    from agentserve.descriptors.openapi import openapi

    return openapi(agent, addresses, runtime.dispatcher.operations.values())


def _announce_openapi(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    document["interactionModel"] = list(dict.fromkeys([*document.get("interactionModel", ()), "openapi"]))
