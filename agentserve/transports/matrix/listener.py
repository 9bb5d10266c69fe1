"""Follows the allowed rooms for as long as the server runs."""

from __future__ import annotations

import asyncio
import contextlib
import os
import ssl
from collections.abc import Collection, Sequence

from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.system.background import Background
from agentserve.descriptors.addresses import Site
from agentserve.transports.brokered import BrokeredListener
from agentserve.transports.matrix import events
from agentserve.transports.matrix.addresses import MatrixAccount, MatrixAddress
from agentserve.transports.matrix.homeserver import Homeserver, HomeserverError
from agentserve.transports.matrix.rooms import Chat, Room

_START_SECONDS = 15.0
_STOP_SECONDS = 5.0
_LONGEST_POLL = 20.0


class MatrixListener(BrokeredListener):
    """`lease` is how long another process may leave a request unanswered before this one takes over."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        site: Site,
        account: MatrixAccount,
        tls: ssl.SSLContext | None,
        rooms: Sequence[str],
        senders: Collection[str],
        lease: float,
        chat: Chat | None,
    ) -> None:
        super().__init__(f"Matrix homeserver at {account.homeserver}", _START_SECONDS)
        self._dispatcher = dispatcher
        self._site = site
        self._homeserver = Homeserver(account, tls)
        self._names = rooms
        self._senders = frozenset(senders)
        self._lease = lease
        self._chat = chat
        self._instance = os.urandom(8).hex()
        self._user = ""
        self._rooms: dict[str, Room] = {}
        self._writing = Background()
        self._writers: list[asyncio.Task[None]] = []

    async def stop_accepting(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS):
                for room in self._rooms.values():
                    await room.leave()

    async def close(self) -> None:
        await self._connecting.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STOP_SECONDS if self._fault is None else 0):
                for room in self._rooms.values():
                    await room.finish()
                await asyncio.gather(*self._writers)
        await self._writing.stop()
        for room in self._rooms.values():
            await room.abandon()
        await self._homeserver.close()

    def trouble(self) -> str | None:
        return None if self._site.bound.matrix else "not connected to the Matrix homeserver"

    async def _serve(self) -> None:
        try:
            if not self._rooms:
                await self._enter_rooms()
            while True:
                await self._read()
                self._failures = 0
        finally:
            self._site.announce(matrix=None)

    async def _enter_rooms(self) -> None:
        homeserver = self._homeserver
        self._user = await homeserver.whoami()
        joined = {await homeserver.join(name): name for name in self._names}
        for room_id, name in joined.items():
            if await homeserver.state(room_id, "m.room.encryption"):
                raise HomeserverError(f"{name} is encrypted, and calls would be plain text in it", True)
        kinds = [events.REQUEST, events.REPLY, events.CLAIM]
        await homeserver.follow(list(joined), [*kinds, events.MESSAGE] if self._chat else kinds)
        for room_id in joined:  # sent at once, so that a room which takes no events of ours stops start-up
            await homeserver.send(room_id, events.CLAIM, {"instance": self._instance, "leaving": False}, 0)
        self._rooms = {name: Room(name, homeserver, self._dispatcher, self._instance) for name in joined}
        self._writers = [self._writing.start(room.write()) for room in self._rooms.values()]

    async def _read(self) -> None:
        wait = 0 if self._fault else min(self._lease / 2, _LONGEST_POLL)
        # Read all at once, so that a message's age counts the time spent on those before it.
        news = [(event, event.message_for(self._user)) for event in await self._homeserver.events(wait)]
        for event, message in news:
            if (room := self._rooms.get(event.room)) is None:
                continue
            if event.type != events.REQUEST:
                if event.sender == self._user:
                    await room.note(event)
                elif (
                    self._chat and message and event.type == events.MESSAGE and event.sender in self._senders
                ):
                    await room.hear(message, self._chat)
            elif event.sender in self._senders and (addressed := event.frames_for(self._user)):
                await room.request(event.sender, *addressed, event.age)
        self._recover()
        for room in self._rooms.values():
            await room.tend(self._lease)
        if self._site.bound.matrix is None and all(room.claimed for room in self._rooms.values()):
            self._site.announce(matrix=MatrixAddress(self._user, tuple(self._rooms)).url)
            self._tried.set()
