"""The targets that take a homeserver's answer to a sync, through matrix-nio: for a server, and for a caller."""

from __future__ import annotations

import asyncio
import contextlib
import json
from types import SimpleNamespace
from typing import Any

from agentserve import Problem
from agentserve.client.connectors.matrix import _MatrixLink
from agentserve.client.connectors.multiplexer import Multiplexer
from agentserve.client.messages import ClientRequest
from agentserve.server.listeners.matrix import _chat
from agentserve.transports.matrix import events
from agentserve.transports.matrix.addresses import MatrixAccount, MatrixAddress
from agentserve.transports.matrix.homeserver import Homeserver, HomeserverError
from agentserve.transports.matrix.listener import MatrixListener
from benchmarks.fuzz.app import run, server
from benchmarks.fuzz.targets import target

_ACCOUNT = MatrixAccount("http://127.0.0.1", "token")
_BOT, _ALICE, _ROOM, _OURS = "@bot:a.test", "@alice:a.test", "!room:a.test", "ours"
_LARGEST_EVENT = 65_536


def _event(number: int, kind: str, sender: str, **content: object) -> dict[str, Any]:
    facts = {"event_id": f"${number}", "origin_server_ts": 1, "unsigned": {"age": 1}}
    return {"type": kind, "sender": sender, "content": content, **facts}


def _sync(*timeline: object, **more: object) -> dict[str, Any]:
    return {"next_batch": "b", "rooms": {"join": {_ROOM: {"timeline": {"events": [*timeline], **more}}}}}


def _answer(homeserver: Homeserver, user: str, syncs: list[bytes]) -> None:
    """In place of its HTTP requests. A sync after the last raises EOFError."""

    async def send(method: str, path: str, data: Any = None, *_: object) -> Any:
        body = json.dumps({"user_id": user, "room_id": _ROOM, "event_id": "$0", "chunk": [], "start": "a"})
        if "/sync?" in path:
            if not syncs:
                raise EOFError
            body = syncs.pop(0)
        elif "/send/" in path:
            assert (
                len(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
                < _LARGEST_EVENT
            )
            assert '\\"code\\":\\"internal\\"' not in data, data
        elif "/state/" in path:
            body = "{}"

        async def read() -> Any:
            return json.loads(await text())

        async def text() -> str:
            return body if isinstance(body, str) else body.decode()

        labels = {"content_type": "application/json", "content_disposition": None}
        return SimpleNamespace(status=200, json=read, text=text, **labels)

    homeserver._client.send = send


_CLAIM = _event(1, events.CLAIM, _BOT, instance=_OURS, leaving=False)
_OTHER = _event(2, events.CLAIM, _BOT, instance="other", leaving=False)
_LEAVING = _event(3, events.CLAIM, _BOT, instance="other", leaving=True)
_THREAD = {"rel_type": "m.thread", "event_id": "$1", "m.in_reply_to": {"event_id": "$1"}}


def _request(number: int, *frames: object) -> dict[str, Any]:
    lines = "\n".join(map(json.dumps, frames))
    return _event(number, events.REQUEST, _ALICE, to=_BOT, session="s", frames=lines)


def _said(number: int, body: str, msgtype: str = "m.text", **more: object) -> dict[str, Any]:
    return _event(number, events.MESSAGE, _ALICE, msgtype=msgtype, body=body, **more)


@target(
    _sync(_CLAIM, _request(4, {"id": 1, "params": {"n": 1}}, {"id": 2, "op": "agents"})),
    _sync(_CLAIM, _request(4, {"id": 1, "skill": "echo"}), _OTHER, _request(5, {"id": 1, "op": "end"})),
    _sync(_OTHER, _LEAVING, _request(4, {"id": 1}), _said(5, "a"), _CLAIM, limited=True, prev_batch="p"),
    _sync(_CLAIM, _said(4, "> <a> b\n\nc", **{"m.relates_to": _THREAD, "m.mentions": {"user_ids": [_BOT]}})),
    _sync(_CLAIM, _said(4, "a"), _said(5, "!stop"), _said(6, "a.png", "m.image", url="mxc://a/b", info={})),
    _sync(_OTHER, _event(4, events.REPLY, _BOT, instance="other", to=_ALICE, session="s", frames="{}")),
)
def matrix_requests(data: bytes) -> None:
    """Claims, callers' frames and people's messages to a chat skill."""
    runtime = server().runtime

    async def converse() -> None:
        chat = _chat(runtime)
        assert chat is not None
        listener = MatrixListener(
            runtime.dispatcher, runtime.site, _ACCOUNT, None, [_ROOM], [_ALICE], 9, chat
        )
        listener._instance = _OURS
        _answer(listener._homeserver, _BOT, [json.dumps(_sync()).encode(), data])
        with contextlib.suppress(EOFError, HomeserverError):
            await listener._serve()
        await asyncio.sleep(0)
        for room in listener._rooms.values():
            for session in room._sessions.values():
                session.connection.end_of_frames()
        await listener.close()

    run(converse())


def _reply(number: int, *frames: object) -> dict[str, Any]:
    lines = "".join(f"{json.dumps(frame)}\n" for frame in frames)
    return _event(number, events.REPLY, _BOT, to=_ALICE, session=_OURS, instance="i", frames=lines)


@target(
    _sync(
        _reply(1, {"id": "1", "event": "chunk", "data": 1, "seq": 1}),
        _reply(2, {"id": "1", "event": "result"}),
    ),
    _sync(_reply(1, {"id": "1", "event": "opened", "meta": {"a": "b"}}), limited=True, prev_batch="p"),
    _sync(_reply(1, {"event": "error", "status": 413, "code": "too-large", "detail": "limit of 5 bytes"})),
)
def matrix_replies(data: bytes) -> None:
    """An agent's events, for a caller with one call open."""

    async def converse() -> None:
        link = _MatrixLink(Homeserver(_ACCOUNT, None), _ACCOUNT, MatrixAddress(_BOT))
        link._user, link._room, link._session = _ALICE, _ROOM, _OURS
        _answer(link._homeserver, _ALICE, [data])
        calls = Multiplexer(lambda frame: link.encode(frame)[1], brokered=True)
        call = calls.open(ClientRequest("a", "b", {}))
        reading = asyncio.create_task(link.read(calls))
        await asyncio.sleep(0)  # it has then read the sync, or is waiting to ask again
        reading.cancel()
        with contextlib.suppress(EOFError, Problem, asyncio.CancelledError):
            await reading
        call.fail(EOFError())
        with contextlib.suppress(EOFError, Problem):
            while True:
                await call.next()

    run(converse())


@target(b"matrix://a.test:8448/bot%2Fa?room=%21r%3Aa.test&room=%23b%3Aa.test", b"matrix://[::1]/bot")
def matrix_addresses(data: bytes) -> None:
    """A descriptor's endpoint."""
    try:
        address = MatrixAddress.parse(data.decode(errors="surrogateescape"))
    except ValueError:
        return
    assert MatrixAddress.parse(address.url) == address, address.url
