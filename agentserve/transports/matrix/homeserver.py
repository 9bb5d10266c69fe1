"""One account's connection to its homeserver, through matrix-nio."""

from __future__ import annotations

import asyncio
import io
import os
import ssl
from collections import deque
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

import aiohttp
import nio  # type: ignore[import-untyped]

from agentserve.core.backoff import Backoff
from agentserve.core.problems import quoted
from agentserve.descriptors.reading.profiles import member
from agentserve.transports.brokered import BrokerError
from agentserve.transports.matrix.addresses import MatrixAccount
from agentserve.transports.matrix.events import RoomEvent

_REQUEST_SECONDS = 30.0
_BACKOFF = Backoff(0.1, 5.0)
_PAGE = 100
_REMEMBERED_EVENTS = 4096
_OLDEST = 2**53  # milliseconds
_NOTHING = {"not_types": ["*"]}


class HomeserverError(BrokerError):
    def __init__(self, reason: str, lasting: bool = False, code: str | None = None) -> None:
        super().__init__(reason, lasting)
        self.code = code


class _Client(nio.AsyncClient):  # type: ignore[misc]
    """Leaves events as JSON, in the response's `body`. nio raises on some, which would then be asked for forever."""

    async def create_matrix_response(self, response_class: Any, transport_response: Any, **more: Any) -> Any:
        if (
            response_class not in (nio.SyncResponse, nio.RoomMessagesResponse)
            or transport_response.status != 200
        ):
            return await super().create_matrix_response(response_class, transport_response, **more)
        response = nio.Response()
        response.transport_response, response.body = (
            transport_response,
            await self.parse_body(transport_response),
        )
        return response


class Homeserver:
    """Every method but `close` raises HomeserverError, whose text never holds the token."""

    def __init__(self, account: MatrixAccount, tls: ssl.SSLContext | None) -> None:
        config = nio.AsyncClientConfig(max_timeouts=0, encryption_enabled=False)
        self._client = _Client(account.homeserver, config=config, ssl=tls or True)
        self._client.access_token = account.token
        self._rooms: Sequence[str] = ()
        self._wanted: dict[str, Any] = {}
        self._since: str | None = None
        self._seen: deque[str] = deque(maxlen=_REMEMBERED_EVENTS)

    async def whoami(self) -> str:
        user: str = (await self._ask(self._client.whoami(), "accept the access token")).user_id
        self._client.user_id = user
        return user

    async def join(self, room: str) -> str:
        """The room's id."""
        return str((await self._ask(self._client.join(room), f"let us join {room}")).room_id)

    async def room_id(self, room: str) -> str:
        if room.startswith("!"):
            return room
        return str((await self._ask(self._client.room_resolve_alias(room), f"know {room}")).room_id)

    async def joined_rooms(self) -> list[str]:
        return list((await self._ask(self._client.joined_rooms(), "list our rooms")).rooms)

    async def state(self, room: str, kind: str, key: str = "") -> Mapping[str, Any]:
        """Empty if the room has no such state."""
        try:
            asking = self._client.room_get_state_event(room, kind, key)
            return dict((await self._ask(asking, f"show the state of {room}")).content)
        except HomeserverError as error:
            if error.code == "M_NOT_FOUND":
                return {}
            raise

    async def send(self, room: str, kind: str, content: Mapping[str, Any], patience: float) -> None:
        """Tries for `patience` seconds under one transaction id, so the event is stored at most once."""
        transaction = os.urandom(16).hex()
        deadline = asyncio.get_running_loop().time() + patience
        for delay in _BACKOFF.delays():
            try:
                sending = self._client.room_send(room, kind, dict(content), transaction)
                await self._ask(sending, f"take an event for {room}")
                return
            except HomeserverError as error:
                if error.lasting or asyncio.get_running_loop().time() + delay > deadline:
                    raise
            await asyncio.sleep(delay)

    async def upload(self, content: bytes, media_type: str, name: str) -> str:
        """The file's `mxc://` address."""

        async def uploading() -> Any:
            return (await self._client.upload(io.BytesIO(content), media_type, name, filesize=len(content)))[
                0
            ]

        return str((await self._ask(uploading(), "take a file")).content_uri)

    async def follow(self, rooms: Sequence[str], kinds: Sequence[str]) -> None:
        """Pass over the rooms' history, so that `events` begins at the present."""
        # Synapse answers a repeated sync from a cache for minutes. A type that nobody sends makes ours new.
        self._rooms, self._wanted = rooms, {"types": [*kinds, f"agentserve.{os.urandom(8).hex()}"]}
        self._since = (await self._sync(None, 0, 1))["next_batch"]

    async def events(self, wait: float) -> list[RoomEvent]:
        """What came since the last call, in each room's order and once each. A failure loses nothing."""
        synced = await self._sync(self._since, wait, _PAGE)
        found: list[tuple[str, Any]] = []
        for room, news in member(member(synced, "rooms", dict), "join", dict).items():
            timeline = member(news, "timeline", dict)
            missed = (
                await self._between(room, member(timeline, "prev_batch", str))
                if timeline.get("limited")
                else []
            )
            found += [(room, source) for source in (*missed, *member(timeline, "events", list))]
        self._since = synced["next_batch"]
        return [event for room, source in found if (event := self._first_sight(room, source))]

    async def close(self) -> None:
        await self._client.close()

    async def _sync(self, since: str | None, wait: float, limit: int) -> Any:
        room = dict.fromkeys(("state", "ephemeral", "account_data"), _NOTHING)
        wanted = {"rooms": list(self._rooms), "timeline": self._wanted | {"limit": limit}, **room}
        syncing = self._client.sync(
            int(wait * 1000),
            {"presence": _NOTHING, "account_data": _NOTHING, "room": wanted},
            since,
            set_presence="offline",
        )
        synced = getattr(await self._ask(syncing, "let us sync", wait), "body", None)
        if not member(synced, "next_batch", str):
            raise HomeserverError("its answer to a sync has no next_batch")
        return synced

    async def _between(self, room: str, until: str) -> list[Any]:
        """A sync gives only the latest events of a busy room."""
        missed, start = [], self._since
        while start and until:
            asking = self._client.room_messages(
                room, start, until, nio.MessageDirection.front, _PAGE, self._wanted
            )
            page = getattr(await self._ask(asking, f"show the events of {room}"), "body", None)
            if not member(page, "start", str):
                raise HomeserverError(f"its answer is not a page of the events of {room}")
            missed += member(page, "chunk", list)
            start = end if (end := member(page, "end", str)) != start else None
        return missed

    def _first_sight(self, room: str, source: Any) -> RoomEvent | None:
        if not isinstance(source, dict):
            return None
        name, content, unsigned = str(source.get("event_id")), source.get("content"), source.get("unsigned")
        if name in self._seen or not isinstance(content, dict):
            return None
        self._seen.append(name)
        age = unsigned.get("age") if isinstance(unsigned, dict) else None
        seconds = min(max(age, 0), _OLDEST) / 1000 if type(age) is int else 0.0
        return RoomEvent(room, str(source.get("type")), str(source.get("sender")), content, seconds, name)

    async def _ask(self, request: Awaitable[Any], what: str, wait: float = 0) -> Any:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS + wait):
                response = await request
        except TimeoutError:
            raise HomeserverError("it did not answer in time") from None
        except (aiohttp.ClientError, OSError) as error:
            lasting = isinstance(error, aiohttp.ClientConnectorCertificateError)
            raise HomeserverError(str(error) or type(error).__name__, lasting) from None
        except (ValueError, RecursionError):
            raise HomeserverError("its answer cannot be read as JSON") from None
        status = getattr(response.transport_response, "status", 0)
        if isinstance(response, nio.ErrorResponse) or status >= 400:
            code = getattr(response, "status_code", None) or ("M_NOT_FOUND" if status == 404 else None)
            told = f"{status} {quoted(code)}" if code else f"status {status}"
            raise HomeserverError(f"it does not {what} ({told})", 400 <= status < 500 and status != 429, code)
        return response
