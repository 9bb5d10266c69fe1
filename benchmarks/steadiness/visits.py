"""What a caller does in the soak of agents. Each visit is by a new caller, with new ids, and checks its replies."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import uuid4

import aiomqtt
import httpx2

from agentserve import Client, Problem
from benchmarks.harness import expect

DEVICES = ("pump-1", "pump-2")


@dataclass
class Visit:
    client: Client  # as this caller, to the server by one transport or to one device
    uri: str
    http: httpx2.AsyncClient  # as this caller, to the server
    broker_port: int
    rng: random.Random
    either: bool  # which of two ways the visit goes, where it has two


def new_id() -> str:
    return uuid4().hex


async def direct_chat(visit: Visit) -> None:
    client, uri, talk = visit.client, f"{visit.uri}/repeat", new_id()
    for _ in range(2):
        said = await client.call(uri, {"message": "a b c"}, conversation=talk, idempotency_key=new_id())
        expect(said, ["a", "b", "c"])
    expect(len([message async for message in client.messages(uri, talk)]), 4)
    async with contextlib.aclosing(client.stream(uri, {"message": "wait b"}, conversation=talk)) as words:
        expect(await anext(words), "wait")
    if visit.either:
        await client.delete_conversation(uri, talk)


async def task_chat(visit: Visit) -> None:
    """Three turns queue, and the first is cancelled."""
    uri, talk = f"{visit.uri}/repeat", new_id()
    first, *others = [
        await visit.client.submit(uri, {"message": text}, conversation=talk) for text in ("wait a", "b", "b")
    ]
    with _too_late():
        await first.cancel()
    for turn in others:
        expect(await turn.result(), ["b"])
    if visit.either:
        await visit.client.erase_me(uri)


async def framework_chat(visit: Visit) -> None:
    talk = new_id()
    for _ in range(2):
        parts = await visit.client.call(f"{visit.uri}/chat", {"message": "Where is it?"}, conversation=talk)
        expect("".join(part for part in parts if isinstance(part, str)), "It is shipped")


async def openai_chat(visit: Visit) -> None:
    asked = {"model": "office/repeat", "stream": True}
    for text in ("hello", "wait"):
        messages = [{"role": "user", "content": f"{text} there"}]
        await _post(visit, "/-/openai/v1/chat/completions", {**asked, "messages": messages}, text)
        await _post(visit, "/-/openai/v1/responses", {**asked, "input": messages}, text)


async def ag_ui_chat(visit: Visit) -> None:
    route, talk = "/-/ag-ui/office/repeat", new_id()
    for text in ("hello", "wait"):
        messages = [{"id": new_id(), "role": "user", "content": f"{text} there"}]
        run = {"threadId": talk, "runId": new_id(), "messages": messages, "tools": [], "context": []}
        await _post(visit, route, run, text)
    if visit.either:
        expect((await visit.http.post(f"{route}/{talk}/stop")).status_code, 204)


async def vercel_chat(visit: Visit) -> None:
    route, talk = "/-/vercel/office/repeat", new_id()
    for text in ("hello", "wait"):
        messages = [{"id": new_id(), "role": "user", "parts": [{"type": "text", "text": f"{text} there"}]}]
        await _post(visit, route, {"id": talk, "messages": messages}, text)
    (await visit.http.get(f"{route}/{talk}/{'stream' if visit.either else 'messages'}")).raise_for_status()


async def _post(visit: Visit, route: str, body: object, word: str) -> None:
    """Reads the reply to its end, or disconnects at the word `wait`."""
    said = False
    async with visit.http.stream("POST", route, json=body) as reply:
        expect(reply.status_code, 200)
        async for line in reply.aiter_lines():
            said |= f'"{word}"' in line
            if said and word == "wait":
                break
    expect(said, True)


async def workflow(visit: Visit) -> None:
    """Waits long enough, half of the time, for the task to be parked."""
    pause = 0.5 if visit.either else 0
    params = {"name": new_id(), "pause": pause}
    task = await visit.client.submit(f"{visit.uri}/order", params, idempotency_key=new_id())
    async with contextlib.aclosing(task.watch()) as log:
        asked = await anext(update async for update in log if update.kind == "ask")
    await asyncio.sleep(pause)
    await visit.client.task(visit.uri, task.id, token=f"manager-{new_id()}").answer(True, asked.data["id"])
    await asyncio.sleep(3 * pause)
    await task.signal("paid", 10, idempotency_key=new_id())
    expect(await task.result(), 16)
    expect(bool(await task.steps()), True)


async def abandoned_workflow(visit: Visit) -> None:
    task = await visit.client.submit(f"{visit.uri}/order", {"name": new_id(), "pause": 0})
    await asyncio.sleep(visit.rng.random() / 2)
    await (task.cancel() if visit.either else task.delete())


async def failing_workflow(visit: Visit) -> None:
    task = await visit.client.submit(f"{visit.uri}/doomed")
    expect((await _problem(task.result())).status, 409)
    expect((await _problem((await task.retry()).result())).status, 409)


async def schedule(visit: Visit) -> None:
    client, uri = visit.client, f"{visit.uri}/child"
    await client.create_schedule(uri, {"number": 1}, at=datetime.now(UTC) + timedelta(seconds=3))
    cron = f"{visit.rng.randrange(60)} {visit.rng.randrange(24)} * * *"
    made = await client.create_schedule(uri, {"number": 2}, cron=cron, tz="Europe/Berlin")
    await client.delete_schedule(uri, made["id"])


async def stored_file(visit: Visit) -> None:
    client, content = visit.client, visit.rng.randbytes(visit.rng.randrange(1, 400_000))
    blob = await client.put_file(visit.uri, content, name=new_id())
    copy = await client.call(f"{visit.uri}/copy", {"source": {"id": blob.id}})
    expect(b"".join([piece async for piece in client.stream_file(visit.uri, copy)]), content)
    async with contextlib.aclosing(client.stream_file(visit.uri, blob)) as pieces:
        await anext(pieces)
    with contextlib.suppress(_GivenUp):
        await client.put_file(visit.uri, _cut_short(content))
    if visit.either:
        await client.delete_file(visit.uri, blob)


async def browser_file(visit: Visit) -> None:
    content = visit.rng.randbytes(visit.rng.randrange(10, 400_000))
    reply = await visit.http.post("/office/digest", files={"source": (new_id(), content)})
    expect(reply.json(), hashlib.sha256(content).hexdigest())
    url = (await visit.http.post("/-/files", content=content)).json()["url"]
    expect((await visit.http.get(url, headers={"range": "bytes=2-8"})).content, content[2:9])


class _GivenUp(Exception):
    pass


async def _cut_short(content: bytes) -> AsyncIterator[bytes]:
    yield content
    await asyncio.sleep(0.05)
    raise _GivenUp


async def fleet(visit: Visit) -> None:
    client, device = visit.client, visit.rng.choice(DEVICES)
    uri = f"agent+mqtt://127.0.0.1:{visit.broker_port}/pump/where"
    expect(await client.call(uri, device=device), device)
    await client.send(uri, device=device)
    replies = client.broadcast(uri, device=None)
    expect(sorted([reply.result async for reply in replies]), list(DEVICES))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.2):
            await anext(client.broadcast(uri, {"pause": 5}, device=None))


async def topic_messages(visit: Visit) -> None:
    """The server and every device hear each."""
    room = new_id()
    async with aiomqtt.Client("127.0.0.1", visit.broker_port) as sensor:
        await sensor.subscribe(f"heard/{room}", qos=1)
        for value, kind in enumerate(("level", "alarm")):
            await sensor.publish(f"sensors/{room}/{kind}", json.dumps(value), qos=1)
            for _ in range(1 + len(DEVICES)):
                expect((await anext(sensor.messages)).payload, b"%d" % value)


async def _problem(result: Awaitable[Any]) -> Problem:
    try:
        await result
    except Problem as problem:
        return problem
    raise AssertionError("expected a problem")


@contextlib.contextmanager
def _too_late() -> Any:
    try:
        yield
    except Problem as problem:
        expect(problem.code, "conflict")


VISITS: list[Callable[[Visit], Awaitable[None]]] = [
    direct_chat,
    task_chat,
    framework_chat,
    openai_chat,
    ag_ui_chat,
    vercel_chat,
    workflow,
    abandoned_workflow,
    failing_workflow,
    schedule,
    stored_file,
    browser_file,
    fleet,
    topic_messages,
]
