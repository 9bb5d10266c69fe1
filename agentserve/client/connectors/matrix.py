"""Matrix: frames as events in a room that the caller's account shares with the agent's."""

from __future__ import annotations

import asyncio
import contextlib
import os
from time import monotonic

from agentserve.client.calls.credentials import SECRET_META
from agentserve.client.connectors.dialling import Dialling
from agentserve.client.connectors.lines import encode_frame, read_frame
from agentserve.client.connectors.multiplexer import Multiplexer, OpenCall
from agentserve.client.connectors.sessions import FrameChannel, SessionPool
from agentserve.client.errors import NoTransport
from agentserve.client.messages import Connector, Update
from agentserve.client.resolution import Endpoint
from agentserve.core.calls import FINAL_EVENTS
from agentserve.core.frames.encoding import Frame
from agentserve.core.problems import MissingExtra
from agentserve.transports.matrix import events
from agentserve.transports.matrix.addresses import MatrixAccount, MatrixAddress

try:
    from agentserve.transports.matrix.homeserver import Homeserver
except ImportError as error:
    raise NoTransport(str(MissingExtra("Matrix", "matrix", error))) from None

_POLL_SECONDS = 5.0
_OUTAGE_SECONDS = 10.0  # the homeserver keeps what is sent meanwhile, so a short one loses nothing
_SILENCE_MARGIN = 10.0
_GREETING = '{"id":0,"op":"agents"}'


def connector(endpoint: Endpoint, dialling: Dialling) -> Connector:
    try:
        address, account = MatrixAddress.parse(endpoint.url), dialling.matrix or _from_environment()
    except ValueError as error:
        raise NoTransport(f"Matrix cannot be used: {error}.") from None

    async def dial() -> _MatrixLink:
        link = _MatrixLink(Homeserver(account, dialling.ssl_context), account, address)
        try:
            await link.find_agent(dialling.connect_timeout * 0.9)
        except BaseException:
            await link.close()
            raise
        return link

    return SessionPool(f"{address.user} on Matrix", dial, dialling.connect_timeout)


def _from_environment() -> MatrixAccount:
    homeserver, token = os.environ.get("AGENTSERVE_MATRIX"), os.environ.get("AGENTSERVE_MATRIX_TOKEN")
    if not homeserver or not token:
        raise ValueError(
            "a caller needs an account. Pass matrix=MatrixAccount(...), "
            "or set AGENTSERVE_MATRIX and AGENTSERVE_MATRIX_TOKEN"
        )
    return MatrixAccount(homeserver, token)


class _MatrixLink(FrameChannel[bytes]):
    brokered = True

    def __init__(self, homeserver: Homeserver, account: MatrixAccount, address: MatrixAddress) -> None:
        self._homeserver = homeserver
        self._account = account
        self._address = address
        self._session = os.urandom(16).hex()
        self._user = self._room = ""
        self._open: dict[object, OpenCall] = {}

    async def find_agent(self, patience: float) -> None:
        """Settle on the room in which it answers, so that an agent which is not there fails a call at once."""
        deadline = monotonic() + patience
        self._user = await self._homeserver.whoami()
        rooms = await self._shared_rooms()
        if not rooms:
            raise ConnectionError(f"{self._user} has joined no unencrypted room in which it answers")
        await self._homeserver.follow(rooms, [events.REPLY])
        refusals = []
        for room in rooms:
            try:
                await self._post(room, _GREETING)
            except ConnectionError as error:  # we may not be allowed to write in every room
                refusals.append(error)
        if len(refusals) == len(rooms):
            raise refusals[0]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline - monotonic()):
                while not (replies := await self._replies()):
                    pass
                self._room = replies[0][0]
                return
        raise ConnectionError(f"it does not answer; it is not running, or does not allow {self._user} there")

    def encode(self, frame: Frame) -> tuple[bytes, int]:
        if "meta" in frame:
            meta = frame["meta"]
            if not self._account.share_credentials and any(name in meta for name in SECRET_META):
                raise NoTransport(
                    "Credentials would stay in the room's history, for all its members to read. "
                    "Leave them out, or set share_credentials on the MatrixAccount."
                )
            call = OpenCall(frame, _SILENCE_MARGIN)
        else:
            call = self._open[frame["id"]]
            frame = call.follow_up(frame)
        line = encode_frame(frame) + b"\n"
        if events.size_in_event(line) > events.MOST_FRAME_BYTES:
            raise events.too_large_for_an_event("The message")
        self._open[frame["id"]] = call
        return line, len(line)

    async def write(self, items: list[bytes]) -> None:
        for frames in events.packed(items):
            await self._post(self._room, frames)

    async def read(self, calls: Multiplexer) -> None:
        reached = monotonic()
        while True:
            try:
                replies = await self._replies()
            except ConnectionError:
                if monotonic() - reached > _POLL_SECONDS + _OUTAGE_SECONDS:
                    raise
                await asyncio.sleep(0.5)
                continue
            for room, lines in replies:
                for line in filter(None, lines.splitlines() if room == self._room else ()):
                    await self._deliver(read_frame(line, events.MOST_FRAME_BYTES), calls)
            reached = monotonic()
            for call in list(calls.live.values()):
                if problem := self._open[call.id].silence(self._address.user):
                    call.abort(problem)
            self._open = {name: call for name, call in self._open.items() if name in calls.live}

    async def close(self) -> None:
        await self._homeserver.close()

    async def _shared_rooms(self) -> list[str]:
        """Only rooms that the account has joined, so that no descriptor can take it into one."""
        homeserver, own = self._homeserver, self._account.room
        named = [await homeserver.room_id(own)] if own else self._address.rooms
        return [
            room
            for room in await homeserver.joined_rooms()
            if (not named or room in named)
            and (await homeserver.state(room, "m.room.member", self._address.user)).get("membership")
            == "join"
            and not await homeserver.state(room, "m.room.encryption")
        ]

    async def _post(self, room: str, frames: str) -> None:
        content = {"to": self._address.user, "session": self._session, "frames": frames}
        await self._homeserver.send(room, events.REQUEST, content, _OUTAGE_SECONDS)

    async def _replies(self) -> list[tuple[str, bytes]]:
        """Any member of the room can read our session's name, so only the sender tells the agent's events."""
        return [
            (event.room, addressed[1])
            for event in await self._homeserver.events(_POLL_SECONDS)
            if event.sender == self._address.user
            and (addressed := event.frames_for(self._user))
            and addressed[0] == self._session
        ]

    async def _deliver(self, frame: Frame, calls: Multiplexer) -> None:
        call_id, update = frame.get("id"), Update.from_frame(frame)
        if type(call_id) is str and call_id in self._open and update.kind not in FINAL_EVENTS:
            self._open[call_id].heard = monotonic()
        await calls.receive(call_id, update)
