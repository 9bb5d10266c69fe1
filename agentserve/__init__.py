"""Serve typed Python functions as agents over HTTPS, WebSocket, gRPC, MQTT and Unix sockets.

The names here and in `agentserve.testing` are public. Other modules are internal; see docs/public.md.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentserve.bridges.mcp.asking.answers import ModelReply, Root, Roots
    from agentserve.client.calls.handles import TaskHandle
    from agentserve.client.client import Client
    from agentserve.client.errors import (
        AddressRefused,
        AgentNotFound,
        ConsentRefused,
        FetchFailed,
        HostNotFound,
        InvalidUri,
        NoTransport,
        RegistryNotFound,
        ResolutionError,
        UntrustedDescriptor,
    )
    from agentserve.client.messages import Unreachable, Update
    from agentserve.client.resolution import Resolution
    from agentserve.client.resolving.consent import Consent, Grant
    from agentserve.client.search import Hit, Hits
    from agentserve.client.sync import SyncClient, SyncTaskHandle
    from agentserve.client.uris import AgentUri
    from agentserve.core.calls import Call, Emit, Event, Handler
    from agentserve.core.context import Context, SyncContext, current_context
    from agentserve.core.definition.agents import Agent
    from agentserve.core.definition.dependencies import Depends
    from agentserve.core.definition.skills import skill
    from agentserve.core.outbound.children import ChildTask, SyncChildTask
    from agentserve.core.outbound.options import Progress, Question, TokenSource
    from agentserve.core.principals import Credentials, Peer, Principal
    from agentserve.core.problems import DefinitionError, Problem, SetupError
    from agentserve.core.steps import Step
    from agentserve.core.values.attachments import Audio, File, Image
    from agentserve.security.auth.api_keys import APIKeys
    from agentserve.security.auth.jwt import JWT
    from agentserve.security.auth.matrix_senders import MatrixSender
    from agentserve.security.auth.peers import MutualTLS, UnixPeer
    from agentserve.security.tokens import ClientCredentials, TokenExchange
    from agentserve.server.server import Server
    from agentserve.transports.matrix.accounts import MatrixAccount

__all__ = [
    "JWT",
    "APIKeys",
    "AddressRefused",
    "Agent",
    "AgentNotFound",
    "AgentUri",
    "Audio",
    "Call",
    "ChildTask",
    "Client",
    "ClientCredentials",
    "Consent",
    "ConsentRefused",
    "Context",
    "Credentials",
    "DefinitionError",
    "Depends",
    "Emit",
    "Event",
    "FetchFailed",
    "File",
    "Grant",
    "Handler",
    "Hit",
    "Hits",
    "HostNotFound",
    "Image",
    "InvalidUri",
    "MatrixAccount",
    "MatrixSender",
    "ModelReply",
    "MutualTLS",
    "NoTransport",
    "Peer",
    "Principal",
    "Problem",
    "Progress",
    "Question",
    "RegistryNotFound",
    "Resolution",
    "ResolutionError",
    "Root",
    "Roots",
    "Server",
    "SetupError",
    "Step",
    "SyncChildTask",
    "SyncClient",
    "SyncContext",
    "SyncTaskHandle",
    "TaskHandle",
    "TokenExchange",
    "TokenSource",
    "UnixPeer",
    "Unreachable",
    "UntrustedDescriptor",
    "Update",
    "current_context",
    "skill",
]

# Loaded on first use, so that defining skills imports no network library.
_HOMES = {
    "bridges.mcp.asking.answers": ["ModelReply", "Root", "Roots"],
    "client.calls.handles": ["TaskHandle"],
    "client.client": ["Client"],
    "client.resolving.consent": ["Consent", "Grant"],
    "client.errors": [
        "AddressRefused",
        "AgentNotFound",
        "ConsentRefused",
        "FetchFailed",
        "HostNotFound",
        "InvalidUri",
        "NoTransport",
        "RegistryNotFound",
        "ResolutionError",
        "UntrustedDescriptor",
    ],
    "client.messages": ["Unreachable", "Update"],
    "client.resolution": ["Resolution"],
    "client.search": ["Hit", "Hits"],
    "client.sync": ["SyncClient", "SyncTaskHandle"],
    "client.uris": ["AgentUri"],
    "core.definition.agents": ["Agent"],
    "core.values.attachments": ["Audio", "File", "Image"],
    "core.calls": ["Call", "Emit", "Event", "Handler"],
    "core.outbound.children": ["ChildTask", "SyncChildTask"],
    "core.outbound.options": ["Progress", "Question", "TokenSource"],
    "core.context": ["Context", "SyncContext", "current_context"],
    "core.definition.dependencies": ["Depends"],
    "core.principals": ["Credentials", "Peer", "Principal"],
    "core.problems": ["DefinitionError", "Problem", "SetupError"],
    "core.definition.skills": ["skill"],
    "core.steps": ["Step"],
    "security.auth.api_keys": ["APIKeys"],
    "security.auth.jwt": ["JWT"],
    "security.auth.matrix_senders": ["MatrixSender"],
    "security.auth.peers": ["MutualTLS", "UnixPeer"],
    "security.tokens": ["ClientCredentials", "TokenExchange"],
    "server.server": ["Server"],
    "transports.matrix.accounts": ["MatrixAccount"],
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"agentserve.{home}"), name)
                return value
        raise AttributeError(f"module 'agentserve' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
