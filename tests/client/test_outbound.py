"""A skill's calls to other agents, in its own server and in another."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import pytest

from agentserve import Agent, Context, Principal, Problem, SetupError, SyncContext
from agentserve.client.net.guard import LOOPBACK
from tests.support.fixtures.client import address_of
from tests.support.sample import sample_agent
from tests.support.waiting import LONG, expire_calls, until

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def by_token(meta):
    return Principal(meta["authorization"].removeprefix("Bearer ")) if "authorization" in meta else None


def front_agent(name="front", **options):
    front = Agent(name, **options)

    @front.skill
    async def relay(uri: str, ctx: Context, params: Any = None, options: Any = None) -> Any:
        return await ctx.call(uri, params, **(options or {}))

    @front.skill
    async def doubled(uri: str, ctx: Context) -> AsyncIterator[int]:
        async for number in ctx.stream(uri, {"to": 3}):
            yield number * 2

    @front.skill
    def blocking(uri: str, ctx: SyncContext) -> list[int]:
        return [*ctx.stream(f"{uri}/count", {"to": 2}), ctx.call(f"{uri}/add", {"a": 7})]

    @front.skill
    async def caught(uri: str, ctx: Context) -> str:
        try:
            return await ctx.call(uri)
        except Problem as problem:
            return problem.code

    return front


@pytest.fixture(params=["short form", "own address", "another server"])
def pair(request, serve, make_client):
    """Gives a client, the front agent's URI, and how the front agent names the sample agent."""

    async def start(sample, **options):
        if request.param == "another server":
            back = await serve(sample)
            server = await serve(front_agent(**options), ca=back.ca, allow_networks=LOOPBACK)
        else:
            back = server = await serve([front_agent(**options), sample])  # loopback is not allowed here
        behind = "sample" if request.param == "short form" else address_of(back)
        client = await make_client(server)
        client.server = server
        return client, address_of(server, "front"), behind

    start.transport = "http" if request.param == "another server" else "inprocess"
    return start


async def test_trace_baggage_and_deadline_are_carried(pair, sample):
    client, front, back = await pair(sample)
    meta = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "baggage": "session.id=7"}
    facts = await client.call(f"{front}/relay", {"uri": f"{back}/facts"}, meta=meta, timeout=50)
    assert (facts["trace"], facts["session"], facts["transport"]) == (TRACE, "7", pair.transport)
    assert 20 < facts["remaining"] <= 50.01
    assert await client.call(f"{front}/doubled", {"uri": f"{back}/count"}) == [0, 2, 4]
    assert await client.call(f"{front}/blocking", {"uri": back}) == [0, 1, 7]


async def test_cancellation_and_timeouts_reach_the_other_agent(pair, sample, probe):
    client, front, back = await pair(sample)
    call = asyncio.create_task(client.call(f"{front}/relay", {"uri": f"{back}/wait"}))
    await until(lambda: probe.log)
    call.cancel()
    await until(lambda: probe.log == ["waiting", "cleaned up"])
    call = asyncio.create_task(client.call(f"{front}/relay", {"uri": f"{back}/wait"}, timeout=LONG))
    await until(lambda: probe.log.count("waiting") == 2)
    expire_calls(client.server)
    with pytest.raises(Problem, match="504 timeout"):
        await call
    await until(lambda: probe.log.count("cleaned up") == 2)


async def test_a_cancelled_call_cancels_the_task_that_it_follows(pair, probe):
    sample = sample_agent(probe)
    client, front, back = await pair(sample)
    params = {"uri": f"{back}/wait", "options": {"meta": {"prefer": "respond-async"}}}
    call = asyncio.create_task(client.call(f"{front}/relay", params))
    await until(lambda: probe.log)
    await client.call(f"{front}/relay", {"uri": f"{back}/add?a=1"})  # by now the 202 has been read
    call.cancel()
    await until(lambda: probe.log == ["waiting", "cleaned up"])


async def test_the_caller_s_token_is_never_forwarded_unasked(pair, probe):
    client, front, back = await pair(sample_agent(probe, auth=lambda meta: by_token(meta)), auth=by_token)
    assert await client.call(f"{front}/caught", {"uri": f"{back}/facts"}, token="ada") == "unauthenticated"
    with pytest.raises(Problem, match="bad-gateway") as raised:
        await client.call(f"{front}/relay", {"uri": f"{back}/facts"}, token="ada")
    assert raised.value.extensions["upstream"]["status"] == 401
    params = {"uri": f"{back}/facts", "options": {"token": "robot"}}
    assert (await client.call(f"{front}/relay", params, token="ada"))["subject"] == "robot"


async def test_behind_the_same_authenticator_the_caller_stays_itself(serve, make_client, probe):
    sample = sample_agent(probe)
    sample.skill(lambda: "secret", id="admin", scopes=["admin"])
    server = await serve([front_agent(), sample], auth=by_token)
    client, front = await make_client(server, token="ada"), address_of(server, "front")
    assert (await client.call(f"{front}/relay", {"uri": "sample/facts"}))["subject"] == "ada"
    assert await client.call(f"{front}/caught", {"uri": "sample/admin"}) == "forbidden"
    assert await client.call(f"{front}/relay", {"uri": "caught?uri=missing"}) == "skill-not-found"


async def test_the_server_s_settings_govern_its_calls(serve, make_client, sample, tmp_path):
    back = await serve(sample)
    for settings, code in [
        ({"ca": back.ca}, "address-refused"),
        ({"allow_networks": LOOPBACK}, "fetch-failed"),
    ]:
        server = await serve(front_agent(), **settings)
        client = await make_client(server)
        assert (
            await client.call(f"{address_of(server, 'front')}/caught", {"uri": f"{address_of(back)}/raw"})
            == code
        )
    for settings, cause in [
        ({"ca": tmp_path / "no.pem"}, "--ca"),
        ({"allow_networks": "lan"}, "--allow-networks"),
    ]:
        with pytest.raises(SetupError, match=cause):
            await serve(sample, **settings)


@pytest.mark.parametrize(("step", "runs"), [(0, 3), (1, 17)])
@pytest.mark.parametrize("servers", [1, 2])
async def test_a_loop_is_stopped(serve, make_client, tmp_path, step, runs, servers):
    uris, seen, stops = {}, [], []

    def player(name, other):
        async def hit(count: int, ctx: Context) -> None:
            seen.append(name)
            try:
                await ctx.call(uris[other], {"count": count + step})
            except Problem as problem:
                stops.append(problem.code)
                raise

        return Agent(name, skills=[hit])

    ping, pong = player("ping", "pong"), player("pong", "ping")
    first = await serve([ping, pong])
    if servers == 2:
        first, second = [await serve(agent, ca=first.ca, allow_networks=LOOPBACK) for agent in (ping, pong)]
    uris |= {"ping": address_of(first, "ping"), "pong": address_of(second if servers == 2 else first, "pong")}
    with pytest.raises(Problem, match="bad-gateway"):
        await (await make_client(first)).call(uris["ping"], {"count": 0})
    assert (len(seen), stops[0]) == (runs, "loop-detected")
