"""What the MQTT and Matrix listeners share: each dials a server of someone else's, and must stay connected."""

from __future__ import annotations

import asyncio
import contextlib
import logging

from agentserve.core.backoff import Backoff
from agentserve.core.ports import Service
from agentserve.core.problems import SetupError
from agentserve.core.system.background import Background

log = logging.getLogger("agentserve")

_BACKOFF = Backoff(0.1, 10.0, jitter=0.5)


class BrokerError(ConnectionError):
    """`lasting` marks a refusal or a fault in the settings, which trying again will not mend."""

    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


class BrokeredListener(Service):
    """Runs `_serve` again whenever it fails. Only a lasting fault of the first attempt stops start-up.

    `place` names the broker in messages, and start-up waits `patience` seconds for one that does not answer.
    """

    def __init__(self, place: str, patience: float) -> None:
        self._place = place
        self._patience = patience
        self._fault: BrokerError | None = None
        self._failures = 0  # `_serve` clears it once a connection has proved sound
        self._tried = asyncio.Event()  # `_serve` sets it once calls are taken
        self._connecting = Background()

    async def start(self) -> None:
        self._connecting.start(self._stay_connected())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                await self._tried.wait()
        if self._fault is not None and self._fault.lasting:
            raise SetupError(f"The {self._place} cannot be used: {self._fault}.")

    async def _serve(self) -> None:
        """Connect, and take calls until that fails with a BrokerError."""
        raise NotImplementedError

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._serve()
            except* BrokerError as errors:
                self._report(errors.exceptions[0])
            except* Exception:
                log.exception("The listener on the %s failed, and will connect again.", self._place)
            self._tried.set()
            self._failures += 1
            await asyncio.sleep(_BACKOFF.delay(self._failures))

    def _report(self, error: Exception) -> None:
        assert isinstance(error, BrokerError)
        stops_start_up = error.lasting and not self._tried.is_set()
        if str(error) != str(self._fault) and not stops_start_up:
            log.warning("No connection to the %s: %s. Trying again.", self._place, error)
        self._fault = error

    def _recover(self) -> None:
        if self._fault is not None:
            log.info("Connected to the %s.", self._place)
        self._fault = None
