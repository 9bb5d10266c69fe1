"""Calls an agent with a descriptor through our client, on the first of its transports that answers."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Any, cast

from agentserve.client.calls.following import OperationCall
from agentserve.client.calls.invocation import Invocation
from agentserve.client.calls.routes import CallTarget, Route
from agentserve.client.connectors.dialling import Dialling
from agentserve.client.messages import ClientRequest, Update
from agentserve.client.options import Options
from agentserve.client.remote import RemoteLocator
from agentserve.client.resolution import Endpoint, Resolution, origin_of
from agentserve.client.resolving.resolver import Resolver
from agentserve.client.uris import AgentUri
from agentserve.core.values import jsontext
from agentserve.registry.catalogue.credentials import GatewayCredentials
from agentserve.registry.gateway.upstream import Callee

_URI = AgentUri.parse("agent://catalogue")


class Bindings:
    def __init__(self, network: RemoteLocator, credentials: GatewayCredentials, limit: int) -> None:
        self._network = network
        self._credentials = credentials
        self._limit = limit

    def invoke(
        self, callee: Callee, params: dict[str, Any], meta: dict[str, str]
    ) -> AsyncGenerator[Update, None]:
        def plan(target: CallTarget, route: Route) -> tuple[ClientRequest, bool]:
            payload = jsontext.dumps(params)
            request = ClientRequest(target.agent, target.skill, dict(meta), "call", payload, eventful=True)
            return request, False

        address = _Address.of(callee)
        return Invocation(self._network, address, self._options(callee), self._limit).updates(plan)

    def operate(self, callee: Callee, op: str, operands: dict[str, Any]) -> AsyncGenerator[Update, None]:
        if "data" in operands:
            operands = operands | {"data": jsontext.dumps(operands["data"])}
        address = _Address.of(callee)
        return OperationCall(self._network, address, self._options(callee), self._limit).events(op, operands)

    def _options(self, callee: Callee) -> Options:
        """Whether a call may be repeated is for its own caller to say."""
        return {**self._credentials.options(callee.route["url"], callee.owner), "retries": 0}


def catalogue_network(dialling: Dialling) -> RemoteLocator:
    network = RemoteLocator(dialling, {})
    network.resolver = _AlreadyResolved()
    return network


class _Address(str):
    """Stands in for the URI of an agent that the crawl has resolved, so that a call fetches no document."""

    found: Resolution

    @classmethod
    def of(cls, callee: Callee) -> _Address:
        route, address = callee.route, cls(callee.entry.id)
        endpoints = tuple(Endpoint(*pair) for pair in route["endpoints"])
        skill = callee.operation["name"] if callee.operation else None
        address.found = Resolution(_URI, route["agent"], skill, endpoints, origin_of(route["url"]), {})
        return address


class _AlreadyResolved(Resolver):
    async def resolve(
        self, uri: str | AgentUri, headers: Mapping[str, str] | None = None, *, version: str | None = None
    ) -> Resolution:
        return cast(_Address, uri).found

    def origin(self, uri: str | AgentUri) -> str:
        return cast(_Address, uri).found.origin

    def forget(self, uri: str | AgentUri) -> None:
        """The crawler keeps the endpoints fresh."""
