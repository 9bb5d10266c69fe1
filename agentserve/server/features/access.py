"""Who may call."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, Field, model_validator

from agentserve.core.access import Gate, as_authenticators
from agentserve.core.calls import Call
from agentserve.core.principals import Auth, Authenticator
from agentserve.core.problems import DefinitionError, SetupError
from agentserve.descriptors.addresses import Site
from agentserve.descriptors.authentication import add_authentication, mechanisms
from agentserve.descriptors.protected_resource import (
    OPERATION,
    WELL_KNOWN,
    ProtectedResources,
    authorization_servers,
    metadata_url,
)
from agentserve.server.setting_types import Several
from agentserve.transports.http.requests import Request

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime
    from agentserve.server.settings import Settings


class AccessSettings(BaseModel):
    jwt_issuer: str | None = Field(None, description="Accept JWT access tokens from this issuer.")
    jwt_audience: Several = Field((), description="The audience that a token must be for.")
    jwks: str | Path | None = Field(
        None, description="URL or file of the issuer's keys. Default: found through its metadata."
    )
    jwt_tenant_claim: str = Field("tenant", min_length=1, description="The claim that names a tenant.")
    jwt_single_use: bool = Field(False, description="Refuse a token whose jti has been seen before.")
    jwt_require_bound: bool = Field(False, description="Accept only certificate-bound tokens (RFC 8705).")
    api_keys: Path | None = Field(None, description="Accept the keys in a file from `agentserve keys`.")
    mtls_auth: bool = Field(False, description="Accept a certificate from --client-ca as a caller.")
    unix_auth: bool = Field(False, description="Accept the server's own user on the Unix socket.")
    peer_scopes: Several = Field((), description="Scopes for callers let in by --mtls-auth or --unix-auth.")
    allow_anonymous: bool = Field(False, description="Serve beyond this machine without an authenticator.")

    @model_validator(mode="after")
    def _access_agrees(self) -> Self:
        about_tokens = (
            self.jwt_issuer,
            self.jwt_audience,
            self.jwks,
            self.jwt_single_use,
            self.jwt_require_bound,
        )
        if any(about_tokens) and not (self.jwt_issuer and self.jwt_audience):
            raise ValueError("Checking tokens needs both --jwt-issuer and --jwt-audience")
        if self.peer_scopes and not (self.mtls_auth or self.unix_auth):
            raise ValueError("--peer-scopes needs --mtls-auth or --unix-auth")
        return self


def server_auth(settings: Settings, given: Auth | None) -> Auth | None:
    """The authenticators of agents that have none of their own: those given in code, then the flags'."""
    listed: list[Authenticator] = [*as_authenticators(given)]
    if settings.jwt_issuer:
        from agentserve.security.jwt import JWT

        listed.append(
            JWT(
                issuer=settings.jwt_issuer,
                audience=settings.jwt_audience,
                jwks=settings.jwks,
                tenant_claim=settings.jwt_tenant_claim,
                single_use=settings.jwt_single_use,
                require_bound=settings.jwt_require_bound,
            )
        )
    if settings.api_keys:
        from agentserve.security.api_keys import APIKeys

        listed.append(APIKeys(settings.api_keys))
    if settings.mtls_auth or settings.unix_auth:
        from agentserve.security.peers import MutualTLS, UnixPeer

        listed += [MutualTLS(scopes=settings.peer_scopes)] if settings.mtls_auth else []
        listed += [UnixPeer(scopes=settings.peer_scopes)] if settings.unix_auth else []
    return listed or None


def install(runtime: Runtime) -> None:
    catalog = runtime.catalog
    gates = [*(agent.gate for agent in catalog.every_version), *(skill.gate for skill in catalog.skills())]
    kinds = mechanisms(gates)
    catalog.require_authenticators()
    if runtime.listening and not runtime.loopback:
        refuse_anonymous(runtime, f"--host {runtime.settings.host}")
    _check_tenants(runtime, guarded=bool(kinds))
    if "mtls" in kinds:
        _require_client_ca(runtime, "MutualTLS (--mtls-auth)")
    if "jwt" in kinds:
        _prepare_tokens(runtime, gates)
    runtime.publisher.amendments.append(add_authentication)
    if authorization_servers(gates):
        _publish_metadata(runtime)


def refuse_anonymous(runtime: Runtime, reach: str) -> None:
    """Stop start-up if `reach`, a way in from other machines, leads to a skill that nothing guards."""
    unguarded = [
        skill for skill in runtime.catalog.skills() if not skill.gate.authenticators and not skill.gate.public
    ]
    if unguarded and not runtime.settings.allow_anonymous:
        raise SetupError(
            f"{reach} lets other machines call {unguarded[0]}, which has no authenticator. "
            "Set one with auth=, --api-keys or --jwt-issuer, or pass --allow-anonymous."
        )


def _check_tenants(runtime: Runtime, guarded: bool) -> None:
    """Only a server that authenticates nobody at all may have a tenant that is open to everyone."""
    for skill in runtime.catalog.skills():
        if skill.gate.tenant is not None and not skill.gate.authenticators and not skill.gate.public:
            if guarded:
                raise DefinitionError(
                    f"Skill {skill} belongs to a tenant, but has no authenticator to keep other tenants out. "
                    "Set auth= on the agent or the server, or mark the skill public=True."
                )
            runtime.notes.append("Tenants are not kept apart, since the server has no authenticator.")
            return


def _require_client_ca(runtime: Runtime, what: str) -> None:
    if runtime.listening and runtime.settings.client_ca is None:
        raise SetupError(f"{what} needs --client-ca, or no caller is asked for a certificate.")


def _prepare_tokens(runtime: Runtime, gates: list[Gate]) -> None:
    from agentserve.client.trust import client_context
    from agentserve.security.jwt import JWT

    for gate in gates:
        for checker in (one for one in gate.authenticators if isinstance(one, JWT)):
            if checker.require_bound:
                _require_client_ca(runtime, "require_bound (--jwt-require-bound)")
            if checker.keys.trust is None and runtime.settings.ca is not None:
                checker.keys.trust = client_context(runtime.settings.ca)
            if checker.single_use:
                gate.ledger = functools.partial(_record_use, runtime)


async def _record_use(runtime: Runtime, key: str, value: str, until: float) -> str:
    return await runtime.tasks.setdefault(key, value, until)  # installed after this feature


def _publish_metadata(runtime: Runtime) -> None:
    resources = ProtectedResources(runtime.catalog, runtime.site, runtime.settings.client_ca is not None)
    runtime.dispatcher.operations[OPERATION] = resources.describe

    async def metadata(request: Request) -> None:
        await runtime.http.operate(request, OPERATION, request.scope["path_params"])

    runtime.http.route(WELL_KNOWN, metadata)
    runtime.http.route(WELL_KNOWN + "/{path:path}", metadata)
    for agent in runtime.catalog.every_version:
        for gate in (agent.gate, *(skill.gate for skill in agent.skills.values())):
            if authorization_servers([gate]):
                # A stranger must not tell a private agent's skills from names that it does not have.
                scope = "" if agent.private else " ".join(sorted(gate.scopes))
                gate.hints = functools.partial(_hints, runtime.site, agent.path, scope)


def _hints(site: Site, agent_path: str, scope: str, call: Call) -> dict[str, str]:
    url = metadata_url(site.seen_from(call.base_url).http, call.resource or agent_path)
    return {name: text for name, text in (("scope", scope), ("resource_metadata", url)) if text}
