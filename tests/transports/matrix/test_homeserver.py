"""Answers that Synapse never gives, from a stand-in on loopback."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from agentserve.transports.matrix.addresses import MatrixAccount
from agentserve.transports.matrix.homeserver import Homeserver, HomeserverError


def event(name, **more):
    return {"event_id": name, "type": "m.room.message", "sender": "@a:b", "content": {}, **more}


def sync(batch, *events, **more):
    return {"next_batch": batch, "rooms": {"join": {"!r": {"timeline": {"events": events, **more}}}}}


async def test_a_malformed_event_or_answer_holds_up_no_other(stack):
    odd = ["text", None, event("$2", origin_server_ts="now"), event("$3", unsigned={"age": 10**400})]
    busy = sync("b", *odd, event("$4", unsigned={"age": 1500}), limited=True, prev_batch="p")
    page = {"start": "a", "chunk": [7, event("$1")]}
    answers, positions = [sync("a"), b"\xff", b"[" * 100_000, [], busy, {}, busy, page, sync("c")], []

    async def answer(request):
        positions.append(request.query.get("since") or request.query.get("from"))
        body = answers.pop(0)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_get("/{path:.*}", answer)
    server = await stack.enter_async_context(TestServer(app, host="127.0.0.1"))
    homeserver = Homeserver(MatrixAccount(str(server.make_url("")), "token"), None)
    stack.push_async_callback(homeserver.close)

    await homeserver.follow(["!r"], ["m.room.message"])
    for cause in ("read as JSON", "read as JSON", "no next_batch", "not a page"):
        with pytest.raises(HomeserverError, match=cause):
            await homeserver.events(0)
    ages = {each.id: each.age for each in await homeserver.events(0)}
    assert list(ages) == ["$1", "$2", "$3", "$4"]
    assert (ages["$3"] > 3600, ages["$4"]) == (True, 1.5)
    assert await homeserver.events(0) == []
    assert positions == [None, *"aaaaaaa", "b"]
