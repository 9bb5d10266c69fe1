"""The asynchronous client."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from agentserve.client.caller import Caller
from agentserve.client.calls.credentials import Keyring
from agentserve.client.connectors.dialling import CONNECT_TIMEOUT, MAX_MESSAGE, Dialling
from agentserve.client.net.guard import Guard
from agentserve.client.net.trust import Certificate, File
from agentserve.client.options import DEFAULT_NAMES, Defaults, check_options, meta_of
from agentserve.client.remote import RemoteLocator
from agentserve.client.resolution import Resolution, origin_of
from agentserve.client.resolving.consent import Consent
from agentserve.client.resolving.did import DidMethod
from agentserve.client.resolving.static import Source
from agentserve.client.search import PATIENCE, Hits, SearchOptions, registry_request, search_url
from agentserve.client.uris import AgentUri
from agentserve.core.clock import unchecked_seconds
from agentserve.transports.matrix.addresses import MatrixAccount

if TYPE_CHECKING:
    from agentserve.security.signing.public_keys import Pin


class ClientSettings(Defaults, total=False):
    """With the defaults for calls, what goes to the resolver."""

    trusted_keys: Pin | Iterable[Pin] | None
    static: Mapping[str, Source] | None
    did_methods: Mapping[str, DidMethod] | None
    allow_redirects: Iterable[str]
    consent: Consent | None
    max_document: int


_RESOLVING = frozenset(ClientSettings.__annotations__) - DEFAULT_NAMES


class Arguments(ClientSettings, total=False):
    """All that `Client` takes, so that `SyncClient`'s arguments are checked too."""

    ca: File | None
    cert: Certificate | None
    allow_networks: str | Iterable[str]
    require_signed: bool
    brokers: Sequence[str]
    matrix: MatrixAccount | None
    connect_timeout: float
    max_message: int


class Client(Caller):
    """Calls any agent by its URI. Use it as `async with Client() as client:`, on one event loop.

    `ca` adds to the system's trusted authorities, and `cert` is a client certificate. Private addresses
    are refused unless they are in `allow_networks`. `brokers` lists MQTT URLs with their user and password.
    """

    def __init__(
        self,
        *,
        ca: File | None = None,
        cert: Certificate | None = None,
        allow_networks: str | Iterable[str] = (),
        require_signed: bool = False,
        brokers: Sequence[str] = (),
        matrix: MatrixAccount | None = None,
        connect_timeout: float = CONNECT_TIMEOUT,
        max_message: int = MAX_MESSAGE,
        _guard: Guard
        | None = None,  # in place of allow_networks, for tests that replace look-ups and dialling
        **settings: Unpack[ClientSettings],
    ) -> None:
        check_options(settings, DEFAULT_NAMES | _RESOLVING)
        defaults: Any = {name: value for name, value in settings.items() if name not in _RESOLVING}
        resolving = {name: value for name, value in settings.items() if name in _RESOLVING}
        dialling = Dialling(
            _guard or Guard(allow_networks), ca, cert, brokers, connect_timeout, max_message, matrix
        )
        self._network = RemoteLocator(
            dialling, {"require_signed": require_signed, "timeout": connect_timeout, **resolving}
        )
        super().__init__(self._network, defaults, max_message)

    async def search(self, registry: str, query: str = "", **options: Unpack[SearchOptions]) -> Hits:
        """The agents that fit a need told in plain language, best first, from any server. Raises a Problem."""
        url = search_url(registry)
        meta = meta_of(self._defaults)
        meta |= await Keyring(self._defaults, meta, self._network.http, None).for_origin(origin_of(url))
        patience = unchecked_seconds(self._defaults.get("timeout")) or PATIENCE
        body = {"query": query, **options}
        return Hits(await registry_request(self._network.web(), "POST", url, meta, body, patience))

    async def aclose(self) -> None:
        """Cancels the calls in flight. Tasks go on."""
        await self._network.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def resolved_for_call(client: Client, uri: AgentUri, skill: str | None) -> Resolution:
    """For commands. Unlike `resolve`, it takes a URI that is called although no registry lists it."""
    lookup = client._operation(uri, {"skill": skill})
    return await lookup.within(client._network.resolve_for_call(uri, lookup.options, lookup.keyring))
