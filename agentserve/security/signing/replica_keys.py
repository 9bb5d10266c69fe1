"""Replicas tell each other their public keys, so that each serves the same key set. No secret is stored."""

from __future__ import annotations

import json
import logging
from typing import Any

from agentserve.storage.contract import ANY, Record, Store, StoreError, Write, new_revision

log = logging.getLogger("agentserve")

_KIND, _ALL = "public-key", "all"
_MOST_KEYS = 10_000
# A key outlasts its last replica by this long, which is far longer than a descriptor may be cached.
LEASE = 600


class ReplicaKeys:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: list[dict[str, Any]] = []

    async def exchange(self, own: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Renew our keys and return everyone's. While the store is away, those last seen stand."""
        try:
            expires = await self._store.now() + LEASE
            records = {
                key["kid"]: Record(
                    _KIND, key["kid"], new_revision(), json.dumps(key).encode(), {_ALL: 0}, expires
                )
                for key in own
            }
            await self._store.write(*(Write(record, ANY) for record in records.values()))
            self._known = [
                json.loads(one.body) for one in await self._store.find(_KIND, _ALL, None, _MOST_KEYS)
            ]
        except StoreError as error:
            log.warning("Public signing keys could not be shared through the store (%s).", error)
        named = {key["kid"]: dict(sorted(key.items())) for key in [*self._known, *own]}
        return [named[name] for name in sorted(named)]
