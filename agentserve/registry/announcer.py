"""`--register`: announces a server to a registry, and keeps its entries alive."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import httpx2

from agentserve.client.search import registry_request
from agentserve.core.backoff import Backoff
from agentserve.core.ports import Service
from agentserve.core.problems import Problem
from agentserve.core.system.background import Background

log = logging.getLogger("agentserve")

_FIRST_RETRY = 0.5
_PATIENCE = 60.0
_WITHDRAWAL_SECONDS = 2.0


class Announcer(Service):
    """A registry that is down never stops the server. `sites` are the URLs that it is to crawl."""

    def __init__(
        self,
        http: httpx2.AsyncClient,
        registry: str,
        token: str | None,
        sites: Callable[[], Sequence[str]],
        ttl: float,
        withdraws: bool,
    ) -> None:
        self._http = http
        self._url = registry.removesuffix("/agents") + "/agents"
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._sites = sites
        self._ttl = ttl
        self._withdraws = withdraws
        self._announced: Sequence[str] = ()
        self._keeping = Background()

    async def start(self) -> None:
        self._announced = self._sites()
        for site in self._announced:
            self._keeping.start(self._keep(site))

    async def stop_accepting(self) -> None:
        await self._keeping.stop()
        with contextlib.suppress(Problem, TimeoutError):  # the entry lapses by itself
            async with asyncio.timeout(_WITHDRAWAL_SECONDS):
                for site in self._announced if self._withdraws else ():
                    await self._send("DELETE", None, url=site)

    async def close(self) -> None:
        await self._keeping.stop()
        await self._http.aclose()

    async def _keep(self, site: str) -> None:
        backoff, failures, told = Backoff(_FIRST_RETRY, self._ttl / 3), 0, ""
        while True:
            try:
                await self._send("POST", {"url": site, "ttl": self._ttl})
            except Problem as problem:
                if told != problem.code:
                    log.warning(
                        "%s is not registered at %s, and will try again: %r", site, self._url, str(problem)
                    )
                failures, told = failures + 1, problem.code
                await asyncio.sleep(backoff.delay(failures))
            else:
                if told != "registered":
                    log.info("%s is registered at %s.", site, self._url)
                failures, told = 0, "registered"
                await asyncio.sleep(self._ttl / 3)

    async def _send(self, method: str, body: Any, **query: str) -> None:
        url = str(httpx2.URL(self._url, params=query or None))
        await registry_request(self._http, method, url, self._headers, body, _PATIENCE)
