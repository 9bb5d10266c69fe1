"""One conversation on real servers that are killed and replaced."""

import asyncio
import json
import time

import pytest

from agentserve.conversations.record import KIND, StoredConversation
from tests.support.faults import Fleet
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TURNS = 50


def fleet_of(folder, size, store, lease=2):
    fleet = Fleet(folder, size, store, lease, app="talking_app")
    fleet.http.headers.update({"x-api-key": "ann", "x-conversation-id": "c"})
    return fleet


async def say(fleet, skill, number, server=None):
    """The reply's text, or the task if that fails. It is sent again, with its key, as a client would."""
    options = {"json": {"message": str(number)}, "headers": {"idempotency-key": f"turn-{number}"}}

    async def answered():
        response = await fleet.request("POST", f"/faults/{skill}", server, **options)
        if (
            response.status_code == 409 and "retry_after" in response.json()
        ):  # the key's holder is not missed yet
            return await asyncio.sleep(0.1)
        return response.raise_for_status()

    response = await until(answered, timeout=120)
    if response.status_code == 202:
        task = await fleet.outcome(response.json()["id"], time.monotonic() + 120)
        if task["status"] != "succeeded":
            return task
        events = await fleet.events(task["id"])
    else:
        events = [json.loads(line) for line in response.text.splitlines() if line.strip()]
    restart = max([0, *(place for place, event in enumerate(events) if event["event"] == "restarted")])
    assert events[-1]["event"] == "result", events
    return "".join(event["data"] for event in events[restart:] if event["event"] == "chunk")


async def conversation(store):
    found = [StoredConversation.decode(record) async for record in store.scan(KIND)]
    return found[0] if found else None


async def queued(store, number):
    async def has_them():
        return (stored := await conversation(store)) is not None and len(stored.queue) == number

    await until(has_them, f"{number} turns in the queue", timeout=90)


async def heard(fleet):
    return (await fleet.request("POST", "/faults/heard")).json()


async def held(fleet, skill, number, server):
    """A turn that has begun, and stays until its file is removed; and the server that runs it."""
    (fleet.folder / f"hold.{number}").touch()
    turn = asyncio.ensure_future(say(fleet, skill, number, server))
    [began] = await until(lambda: [note for note in fleet.notes() if note.number == number], timeout=90)
    return turn, next(each for each in fleet.live if each.process.pid == began.pid)


@pytest.mark.timeout(400)
async def test_turns_sent_at_once_to_replicas_that_are_killed_each_run_once_and_alone(
    tmp_path, store_url, open_store
):
    async with fleet_of(tmp_path, 3, store_url) as fleet:
        store = await open_store()
        reviving = asyncio.create_task(fleet.revive())
        orders = [
            tmp_path / f"die.{skill}.{when}"
            for skill in ("direct", "durable")
            for when in ("before", "after")
        ]
        first, holder = await held(fleet, "durable", 0, None)
        others = [
            asyncio.ensure_future(say(fleet, "direct" if number % 2 else "durable", number))
            for number in range(1, TURNS)
        ]
        await queued(store, TURNS)
        for order in orders:
            order.touch()
        holder.kill()
        (tmp_path / "hold.0").unlink()
        replies = await asyncio.gather(first, *others)
        reviving.cancel()

        order = await heard(fleet)
        assert sorted(order) == list(range(TURNS)) and not any(each.exists() for each in orders)
        # Each saw all that came before it, and its caller got the reply that was kept.
        expected = {number: f"{place} turns and {2 * place} messages" for place, number in enumerate(order)}
        assert dict(enumerate(replies)) == expected
        stored = await conversation(store)
        logged = [
            json.loads(item.data)["parts"][0]["text"] for item in await store.log(KIND, stored.key, 0, 1000)
        ]
        assert logged == [text for number in order for text in (str(number), expected[number])]
        assert (stored.turns, stored.queue) == (TURNS, [])
        assert [server.stderr for server in fleet.started if "Traceback" in server.stderr] == []


@pytest.mark.timeout(400)
async def test_a_dead_holder_frees_the_conversation_and_a_deploy_keeps_its_order(
    tmp_path, store_url, open_store
):
    async with fleet_of(tmp_path, 3, store_url) as fleet:
        store = await open_store()
        for number, skill in ((1, "direct"), (3, "once")):
            lost, holder = await held(fleet, skill, number, fleet.live[0])
            survivor = next(each for each in fleet.live if each is not holder)
            following = asyncio.ensure_future(say(fleet, "direct", number + 1, survivor))
            await queued(store, 2)
            if skill == "direct":
                lost.cancel()
            fleet.kill(holder)
            await following
        assert (await lost)["error"]["code"] == "interrupted"
        assert await heard(fleet) == [2, 4]

        first, old = await held(fleet, "durable", 5, None)
        turns = [first]
        for number, skill in ((6, "once"), (7, "durable")):
            turns.append(asyncio.ensure_future(say(fleet, skill, number)))
            await queued(store, len(turns))
        fleet.minor = 1
        await fleet.add()
        fleet.live.remove(old)
        assert await asyncio.to_thread(old.stop) == 0
        (tmp_path / "hold.5").unlink()
        await asyncio.gather(*turns)
        assert await heard(fleet) == [2, 4, 5, 6, 7]
