"""The AgentCard, AX, OpenAPI and .proto documents, and the way in which any feature publishes one of its own."""

from __future__ import annotations

import asyncio
import functools
import logging
from typing import Any
from urllib.parse import unquote

from agentserve.core.definition.catalog import Catalog, CompiledAgent
from agentserve.core.problems import DefinitionError
from agentserve.descriptors import agentcard, exchange
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.descriptor import without_empty
from agentserve.descriptors.publications import Publication
from agentserve.server.features.signing import signatures
from agentserve.server.runtime import Runtime

log = logging.getLogger("agentserve")


def publish(runtime: Runtime, publication: Publication) -> None:
    """Make a document an operation, give it its routes, and have `agentserve export` write it."""
    runtime.dispatcher.declare(runtime.publications.add(publication))


def install(runtime: Runtime) -> None:
    _check_cards(runtime.catalog)
    if not (runtime.shared and runtime.shared.index):  # one worker speaks for all
        _warn_of_claims(runtime)
    runtime.publisher.amendments.append(_add_catalogue_facts)
    if not runtime.settings.no_grpc:
        publish(runtime, Publication("proto", "text/plain; charset=utf-8", _proto, "/agent.proto"))
    if runtime.site.has_http or not runtime.settings.no_grpc:  # a card can name no other transport of ours
        _publish_agentcard(runtime)
    _publish_exchange(runtime)
    if runtime.site.has_http:
        _publish_openapi(runtime)


async def _proto(agent: CompiledAgent, addresses: Addresses) -> str:
    from agentserve.descriptors.proto.text import proto

    return await asyncio.to_thread(proto, agent, addresses)  # slow for an agent with many skills


def _check_cards(catalog: Catalog) -> None:
    owners: dict[str, str] = {}
    for agent in catalog.every_version:
        agentcard.check_options(agent)
        if (given := agent.definition.agent_id) and owners.setdefault(given, agent.key) != agent.key:
            raise DefinitionError(
                f"Agents {owners[given]!r} and {agent.key!r} have the same agent_id. Give each its own."
            )


def _warn_of_claims(runtime: Runtime) -> None:
    """Each is published all the same, since a proxy in front may make it true."""
    settings, catalog = runtime.settings, runtime.catalog
    bridges = {"mcp": (settings.mcp, "--mcp"), "agent2agent": (settings.a2a, "--a2a")}
    for agent in catalog.every_version:
        definition, claims = agent.definition, []
        gates = [agent.gate, *(skill.gate for skill in agent.skills.values())]
        if definition.authentication.get("schemes") and not any(gate.authenticators for gate in gates):
            claims.append("authentication=, but has no authenticator, so anyone can call it. Set auth=")
        for model, (is_on, flag) in bridges.items():
            if model in definition.interaction_model and not is_on:
                claims.append(f"{model!r} in interaction_model=, which is not served. Pass {flag}")
        for version, place in definition.supported_versions.items():
            if "://" not in place and not _serves(catalog, version, unquote(place).rstrip("/")):
                claims.append(
                    f"{place!r} in supported_versions=, which is not served. Serve version {version}"
                )
        for claim in claims:
            log.warning("Agent %r publishes %s, unless a proxy sees to it.", agent.key, claim)


def _serves(catalog: Catalog, version: str, path: str) -> bool:
    """The path may have a proxy's prefix."""
    return any(
        path.endswith((agent.pinned_path, f"{agent.path}/v{version}"))
        or (agent.is_latest and path.endswith(agent.path))
        for agent in catalog.every_version
        if agent.definition.version == version
    )


def _add_catalogue_facts(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    if facts := agentcard.catalogue_facts(agent) | agentcard.own_members(agent):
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
    pinned = functools.partial(build, pinned=True)
    publish(
        runtime,
        Publication(
            "openapi", "application/json", build, "/openapi.json", link="openapi_url", of_version=pinned
        ),
    )
    runtime.publisher.amendments.append(_announce_openapi)


async def _openapi(
    runtime: Runtime, agent: CompiledAgent, addresses: Addresses, pinned: bool = False
) -> dict[str, Any]:
    from agentserve.descriptors.openapi import openapi

    return await asyncio.to_thread(openapi, agent, addresses, runtime.dispatcher.operations.values(), pinned)


def _announce_openapi(document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
    document["interactionModel"] = list(dict.fromkeys([*document.get("interactionModel", ()), "openapi"]))
