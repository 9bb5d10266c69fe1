"""The AX document (Agent Discovery Exchange), for one agent or for the whole server."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.values import jsontext
from agentserve.core.values.encoder import to_json
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.agentcard import catalogue_facts
from agentserve.descriptors.authentication import mechanisms
from agentserve.descriptors.descriptor import agent_url, provider_of, without_empty
from agentserve.descriptors.protected_resource import authorization_servers
from agentserve.descriptors.publications import Publications
from agentserve.descriptors.publisher import Document
from agentserve.descriptors.signatures import JWKS_PATH, Signatures

PATH = "/.well-known/agent-exchange"
MEDIA_TYPE = "application/json"
NAMESPACE = "x-agentserve"

_PROTOCOLS = {"https": "rest", "wss": "websocket"}
_NOT_LISTED = ("endpoint", "unix", "local")  # a repeat of `https`, and places on this machine
_BROKERED = ("mqtt", "matrix")  # the caller's TLS ends at the broker, so its certificate proves nothing
_AUTH = {"jwt": "JWT", "api-key": "API_KEY", "mtls": "mTLS", "custom": "custom"}


@dataclass(frozen=True, slots=True)
class AxDocument:
    publications: Publications
    signatures: Signatures | None
    limits: Mapping[str, Any] | None  # the server's; None keeps the agents' to itself as well
    mutual_tls: bool  # the listeners want a client certificate, whatever the agent asks for
    callbacks: bool

    def stamp(self) -> tuple[str | None, int]:
        """Changes when a key is rotated or an agent retires."""
        return self.signatures.signer().key_id if self.signatures else None, len(self._listed())

    def _listed(self) -> list[CompiledAgent]:
        return [
            agent
            for agent in self.publications.publisher.catalog
            if not (agent.private or agent.definition.tenant or agent.retired)
        ]

    async def of_agent(self, agent: CompiledAgent, addresses: Addresses) -> Document:
        definition = agent.definition
        about = {
            "name": agent.name,
            "description": agent.description,
            "version": definition.version,
            "provider": provider_of(agent).get("organization"),
        }
        skills = [
            without_empty(
                {
                    "id": skill.id,
                    "name": skill.name,
                    "description": skill.description,
                    "tags": list(skill.options.get("tags", ())),
                    "streaming": skill.signature.streams,
                    "stateful": skill.stateful or None,
                    "rate_limit": None if self.limits is None else skill.options.get("rate_limit"),
                }
            )
            for skill in agent.skills.values()
        ]
        own_limits = without_empty({"agent_rate_limit": definition.rate_limit})
        optional = {
            "capabilities": self._hints([agent], list(agent.skills)),
            "schema": self.publications.links(agent, addresses),
            "limits": None if self.limits is None else {**self.limits, **own_limits},
            "extensions": {NAMESPACE: {"skills": skills, **catalogue_facts(agent)}},
        }
        return await self._sealed(about, self._endpoints(agent, addresses), optional, addresses)

    async def of_server(self, addresses: Addresses) -> Document:
        agents = self._listed()
        names = ", ".join(agent.name for agent in agents)
        about = {
            "name": urlsplit(addresses.http or "").hostname or "agentserve",
            "description": f"Serves the agents {names}." if agents else "Serves no public agent.",
        }
        endpoints = [
            endpoint | {"agent": agent.name}
            for agent in agents
            for endpoint in self._endpoints(agent, addresses)
        ]
        places = {agent.name: (agent_url(agent, addresses) or agent.path) + PATH for agent in agents}
        optional = {
            "capabilities": self._hints(
                agents, [str(skill) for agent in agents for skill in agent.skills.values()]
            ),
            "schema": addresses.http and {"agents_url": f"{addresses.http}/.well-known/agents.json"},
            "limits": self.limits,
            "extensions": {NAMESPACE: {"agents": places}},
        }
        return await self._sealed(about, endpoints, optional, addresses)

    def _hints(self, agents: list[CompiledAgent], intents: list[str]) -> dict[str, Any]:
        return {
            "intents": intents,
            "async": True,  # any skill can run as a task
            "streaming": any(skill.signature.streams for agent in agents for skill in agent.skills.values()),
            "supports_callbacks": self.callbacks,
        }

    def _endpoints(self, agent: CompiledAgent, addresses: Addresses) -> list[dict[str, Any]]:
        """Taken from the descriptor, so that a transport which a feature adds there is here too."""
        described = jsontext.loads(self.publications.publisher.descriptor(agent, addresses.http).body)
        urls = {key: url for key, url in described.get("transport", {}).items() if key not in _NOT_LISTED}
        urls |= {name: locate(agent, addresses) for name, locate in self.publications.protocols.items()}
        return [
            {
                "protocol": _PROTOCOLS.get(key, key),
                "url": url,
                "auth": self._auth(agent, direct=key not in _BROKERED),
                "content_type": "application/grpc" if key == "grpc" else "application/json",
            }
            for key, url in urls.items()
            if isinstance(url, str) and "://" in url
        ]

    def _auth(self, agent: CompiledAgent, direct: bool) -> list[str]:
        """`none` means that no skill needs credentials; an empty list, that none can be given this way."""
        guarded = [skill.gate for skill in agent.skills.values() if not skill.gate.public]
        kinds = mechanisms(guarded)
        names = ["mTLS"] if direct and self.mutual_tls else []
        names += ["OAuth2"] if authorization_servers(guarded) else []
        names += [_AUTH[kind] for kind in kinds if kind in _AUTH and (direct or kind != "mtls")]
        return list(dict.fromkeys(names)) if names or kinds else ["none"]

    async def _sealed(
        self,
        about: dict[str, Any],
        endpoints: list[dict[str, Any]],
        optional: dict[str, Any],
        addresses: Addresses,
    ) -> Document:
        """The signature is a detached JWS over the RFC 8785 form of everything else in the document."""
        security = {"issuer": addresses.http} if addresses.http else {}
        if self.signatures is not None:
            await self.signatures.public_keys()  # every replica publishes a key before it signs
            keys = {"jwks_uri": addresses.http + JWKS_PATH} if addresses.http else {}
            security |= {"metadata_signature": "jws", **keys}
        document: dict[str, Any] = {"record_type": "AX", "version": "1.0", "agent": without_empty(about)}
        document |= {"endpoints": endpoints} | without_empty(optional | {"security": security})
        unsigned = to_json(document)
        if self.signatures is None:
            return Document.of(unsigned, MEDIA_TYPE)
        signer = self.signatures.signer()
        security["signature"] = "{protected}..{signature}".format(**signer.detached(unsigned))
        # Signatures are randomised, so the tag is taken without it and every worker gives the same one.
        return Document(to_json(document), Document.of(unsigned + signer.key_id.encode(), MEDIA_TYPE).headers)
