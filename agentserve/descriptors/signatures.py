"""Signs published documents, and publishes the keys. The signing libraries load at first use."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from email.utils import formatdate, parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.definition.catalog import CompiledAgent
from agentserve.core.dispatch.access import AgentVisible, Public
from agentserve.core.operations import AGENT_BASE, Operation, Route
from agentserve.core.problems import Problem, SetupError, unavailable
from agentserve.core.system import open_files
from agentserve.core.values.encoder import to_json
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.publisher import Document, Publisher
from agentserve.security.signing.replica_keys import ReplicaKeys
from agentserve.storage.files import version_of

if TYPE_CHECKING:
    from agentserve.security.signing.signer import Signer

log = logging.getLogger("agentserve")

JWKS_PATH = "/.well-known/jwks.json"
# Signatures are renewed well within the day that verifiers commonly allow, and dated a little early
# for those whose clocks are slow.
RENEWAL, LIFETIME, BACKDATING = 6 * 3600, 24 * 3600, 300


class Signatures:
    def __init__(self, publisher: Publisher, files: Callable[[], Sequence[Path]], create: bool) -> None:
        self.replicas: ReplicaKeys | None = None
        self.clock = time.time
        self._publisher = publisher
        self._files = files
        self._create = create
        self._signer: Signer | None = None
        self._seen: object = None
        self._changed = 0.0
        self._shared: Signer | None = None
        remember = lru_cache(maxsize=16 * (len(publisher.catalog.agents) + 4))
        self._fields = remember(self._sign_response)
        self._detached = remember(self._sign_detached)

    def signer(self) -> Signer:
        """With the keys that the files hold now. Raises SetupError if there never was a usable one."""
        from agentserve.security.signing.signer import Signer

        seen = list(map(version_of, self._files()))
        if self._signer is None or seen != self._seen:
            try:
                signer = Signer.read(self._files(), self._create)
            except SetupError as error:
                if self._signer is None:
                    raise
                if open_files.ran_out(error):
                    return self._signer  # and the next request tries again
                log.error("%s The keys that were read before stay in use.", error)
            else:
                if self._signer is None or signer.ring.public_keys() != self._signer.ring.public_keys():
                    self._signer, self._changed = signer, self.clock()
                    self._publisher.forget()
            self._seen = seen
        return self._signer

    def operations(self) -> list[Operation]:
        detached, keys = [Route("GET", AGENT_BASE + "/-/agent.jws")], [Route("GET", JWKS_PATH)]
        return [
            Operation(
                "describe.jws", self._detached_jws, access=AgentVisible(), routes=detached, read_only=True
            ),
            Operation("jwks", self._key_set, access=Public(), routes=keys, read_only=True),
        ]

    def stage(self, operation: Operation, handler: Handler) -> Handler:
        """Signs the HTTP responses of each operation that answers with a descriptor."""

        async def signing(call: Call, emit: Emit) -> Event:
            if call.transport != "http":
                return await handler(call, emit)
            signer = await self._ready_signer()
            event = await handler(call, emit)
            created = int(self.clock() - BACKDATING) // RENEWAL * RENEWAL
            headers = tuple(call.reply_meta.items())
            call.reply_meta = {**call.reply_meta, **self._fields(signer, event.data, headers, created)}
            return event

        return signing if operation.handler == self._publisher.describe else handler

    async def _detached_jws(self, call: Call, emit: Emit) -> Event:
        signer = await self._ready_signer()
        body = self._publisher.descriptor(call.subject, call.base_url).as_reply(call).data
        return self._detached(signer, body, call.subject.private).as_reply(call)

    async def _key_set(self, call: Call, emit: Emit) -> Event:
        await self._ready_signer()
        document = Document.of(to_json({"keys": await self.public_keys()}), "application/jwk-set+json")
        # A cache that held this past a rotation would make good signatures fail.
        headers = {name: value for name, value in document.headers.items() if name != "last-modified"}
        return Document(document.body, headers | {"cache-control": "no-cache"}).as_reply(call)

    async def public_keys(self) -> list[dict[str, Any]]:
        signer = self.signer()
        own = signer.ring.public_keys()
        keys = own if self.replicas is None else await self.replicas.exchange(own)
        self._shared = signer
        return keys

    def name_keys(self, document: dict[str, Any], agent: CompiledAgent, addresses: Addresses) -> None:
        """The amendment that tells a verifier where our keys are."""
        stated = document.setdefault("authentication", {})
        stated.setdefault("schemes", [])
        if addresses.http is not None and "jwksUri" not in stated:
            stated["jwksUri"] = addresses.http + JWKS_PATH
        elif "jwks" not in stated:
            stated["jwks"] = {"keys": self.signer().ring.public_keys()}

    async def _ready_signer(self) -> Signer:
        """Every replica knows a key before any response is signed with it."""
        try:
            signer = self.signer() if self._signer else await asyncio.to_thread(self.signer)
        except SetupError as error:
            log.error("%s", error)
            raise unavailable("The server cannot use its signing key. Its log has the cause.") from None
        if signer is not self._shared:
            await self.public_keys()
        return signer

    def _sign_response(
        self, signer: Signer, body: bytes, pairs: tuple[tuple[str, str], ...], created: int
    ) -> dict[str, str]:
        headers = dict(pairs)
        modified = parsedate_to_datetime(headers["last-modified"]).timestamp()
        # Some caches keep their old headers after a 304, so a new signature is a new version.
        return signer.response_fields(body, headers, created, created + LIFETIME) | {
            "etag": f'{headers["etag"][:-1]}-{signer.key_id[:8]}-{created // RENEWAL:x}"',
            "last-modified": formatdate(max(modified, self._changed, created + BACKDATING), usegmt=True),
        }

    def _sign_detached(self, signer: Signer, body: bytes, private: bool) -> Document:
        try:
            return Document.of(to_json(signer.detached(body)), "application/jose+json", private)
        except ValueError as error:
            raise Problem.of("not-found", f"This document has no RFC 8785 form to sign: {error}.") from None
