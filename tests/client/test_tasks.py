"""Tasks through the client, on every binding."""

import asyncio
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import pytest

from agentserve import Agent, Context, Principal, Problem
from tests.support.fixtures.client import address_of
from tests.support.sample import Parcel
from tests.support.waiting import until


def by_token(meta):
    return Principal(meta["authorization"].removeprefix("Bearer ")) if "authorization" in meta else None


@pytest.fixture
def worker(probe):
    agent = Agent("sample", auth=by_token)

    @agent.skill(task=True, resume=True)
    async def pack(ctx: Context) -> Parcel:
        await ctx.progress(1, 2)
        return Parcel(label=await ctx.ask("Label?"), count=await ctx.ask("How many?", int))

    @agent.skill(task=True, resume=True)
    async def pages() -> AsyncIterator[int]:
        yield -1 if probe.log == ["changed"] else 1
        probe.log.append("waiting")
        await probe.release.wait()
        yield 2

    @agent.skill
    async def refuse() -> None:
        raise Problem(503, "Not today.", code="closed")

    return agent


async def test_call_follows_a_task_and_answers_it(client_to, worker):
    client, uri = await client_to(worker, token="ada")
    answers, seen = {"Label?": "box", "How many?": 3}, []
    parcel = await client.call(
        f"{uri}/pack", returns=Parcel, on_ask=lambda question: answers[question.text], on_progress=seen.append
    )
    assert (parcel, seen[0].total) == (Parcel(label="box", count=3), 2)


async def test_a_handle_s_whole_life(client_to, worker, probe):
    client, uri = await client_to(worker, token="ada")
    task = await client.submit(f"{uri}/pack")
    with pytest.raises(Problem, match="Label") as raised:
        await task.result()
    assert (raised.value.extensions["task"], await task.status()) == (task.id, "input-required")
    await task.answer("box")
    asked = []
    again = client.task(uri, task.id)
    assert (await again.result(on_ask=lambda question: asked.append(question.text) or 2))["count"] == 2
    assert asked == ["How many?"]
    log = [event async for event in again.watch()]
    assert [event.seq for event in log] == list(range(1, len(log) + 1)) and log[-1].kind == "result"
    assert [event async for event in again.watch(after=2)] == log[2:]
    with pytest.raises(Problem, match="no open question"):
        await task.answer("late")

    stopped, failed = await client.submit(f"{uri}/pages"), await client.submit(f"{uri}/refuse")
    await stopped.cancel()
    for ended, code in [(stopped, "cancelled"), (failed, "closed")]:
        with pytest.raises(Problem, match=code):
            await ended.result()
    assert [found["id"] async for found in client.tasks(uri)] == [failed.id, stopped.id, task.id]
    assert [found["id"] async for found in client.tasks(f"{uri}/pages")] == [stopped.id]
    assert [found["id"] async for found in client.tasks(uri, status="failed")] == [failed.id]
    with pytest.raises(Problem, match="task-not-found"):
        await client.task(uri, task.id, token="bob").get()
    await task.delete()
    with pytest.raises(Problem, match="task-not-found"):
        await task.result()


@pytest.mark.parametrize("binding", ["https"])
async def test_a_listing_goes_through_every_page(client_to, worker):
    client, uri = await client_to(worker, token="ada", meta={"baggage": "session.id=7"})
    made = await asyncio.gather(*(client.submit(f"{uri}/refuse") for _ in range(60)))
    await client.submit(f"{uri}/refuse", meta={"baggage": "session.id=8"})
    listed = [task["id"] async for task in client.tasks(uri, labels={"session.id": "7"})]
    assert sorted(listed) == sorted(task.id for task in made)


@pytest.mark.parametrize("binding", ["https"])
async def test_giving_up_leaves_the_task_running_and_names_it(client_to, worker, probe):
    client, uri = await client_to(worker, token="ada")
    task = await client.submit(f"{uri}/pages")
    with pytest.raises(Problem, match="timeout") as raised:
        await task.result(timeout=0.3)
    probe.release.set()
    assert await client.task(uri, raised.value.extensions["task"]).result() == [1, 2]


@pytest.mark.parametrize("binding", ["https", "wss", "mqtt"])
async def test_a_watch_resumes_with_no_gap_and_no_repeat(client_to, worker, probe, cords):
    client, uri = await client_to(worker, token="ada", _guard=cords.guard)
    chunks = client.stream(f"{uri}/pages")
    assert await anext(chunks) == 1
    cords.cut()
    probe.release.set()
    assert [chunk async for chunk in chunks] == [2]


async def test_followers_outlast_a_restart_which_voids_chunks_that_differ(serve, make_client, worker, probe):
    server = await serve(worker)
    port, uri = urlsplit(server.addresses.http).port, address_of(server)
    client = await make_client(server, token="ada")
    task, heard = await client.submit(f"{uri}/pages"), []
    gathered = asyncio.create_task(task.result())
    strict, lenient = task.stream(), task.stream(on_restart=lambda: heard.append("restart"))
    assert (await anext(strict), await anext(lenient)) == (1, 1)
    await until(lambda: probe.log)
    await server.__aexit__(None, None, None)
    probe.log[:] = ["changed"]
    probe.release.set()
    await serve(worker, port=port)
    assert await gathered == [-1, 2]
    async for chunk in lenient:
        heard.append(chunk)
    assert heard == ["restart", -1, 2]
    with pytest.raises(Problem, match="restarted"):
        await anext(strict)
