"""What every store must do."""

import asyncio
import math
import random

import pytest
from limits import parse

from agentserve.storage.contract import ANY, FORMAT, LOG_BYTES_READ, VALUE, Append, Logged, Record, Write
from agentserve.storage.counters import Claim
from agentserve.storage.open import choose_store
from tests.support.waiting import until

IDS = ["a", "a b", "a:b*", "é\n'\"%", "a\0b", "[x", "x" * 5000]


def note(id="n", revision=1, body=b"\xff", expires=None, **indexes):
    return Record("note", id, revision, body, indexes, expires)


def items(*numbers, data=b"\0 \n"):
    return [Logged(number, "line", data, number / 3) for number in numbers]


@pytest.mark.parametrize("id", IDS, ids=range(len(IDS)))
async def test_what_is_written_is_read_and_heard_elsewhere_until_deleted(open_store, id):
    writer, reader, heard = await open_store(), await open_store(), []
    reader.watchers["note"] = lambda id: asyncio.current_task() and heard.append(id)
    record = note(id, 2**62, expires=4e9, next=1.5, mine=0)
    assert await writer.write(Write(record, None, items(1, 2), {"page": b""}))
    assert await reader.get("note", id) == record
    assert (
        await reader.find("note", "mine", None, 9) == [one async for one in reader.scan("note")] == [record]
    )
    assert (await reader.due("note", "next", 1.5, 9), await reader.log("note", id, 0, 9)) == (
        [id],
        items(1, 2),
    )
    assert [await reader.entry("note", id, name) for name in ("page", "other")] == [b"", None]
    assert (await reader.get("other", id), await reader.count("other", "next")) == (None, 0)

    async def heard_of_a_write():
        return await writer.write(Write(record, ANY)) and id in heard

    await until(heard_of_a_write)
    assert not await writer.write(Write(record, 2**62 - 1, delete=True))
    assert await writer.write(Write(record, 2**62, delete=True))
    assert (await reader.get("note", id), await reader.entry("note", id, "page")) == (None, None)
    assert await reader.log("note", id, 0, 9) == await reader.find("note", "mine", None, 9) == []
    assert await reader.count("note", "next") == await reader.count("note", "mine") == 0


async def test_every_key_of_every_kind_is_listed(open_store):
    store = await open_store()
    records = [
        *(note(id, expires=4e9, mine=0) for id in IDS),
        *(Record.value(str(n), b"") for n in range(1100)),
    ]
    records.append(Record("note-of-tomorrow", "", 1, b""))
    await store.write(*(Write(record, None) for record in [*records, note("expired", expires=1)]))
    assert {key async for key in store.scan_keys()} == {record[:2] for record in records}


async def test_an_outline_tells_where_a_log_begins_and_names_the_entries(open_store):
    store = await open_store()
    await store.write(
        Write(note(), None, items(*range(1, 12)), {"b:1": b"", "event:1": b"x", "B": b"y"}, trim=8)
    )
    await store.write(Write(note("late"), None, items(70, 71)), Write(note("bare"), None))
    assert await store.outline("note", "n") == (8, ["B", "b:1", "event:1"])
    assert await store.outline("note", "late") == (69, [])
    assert await store.log("note", "late", 69, 9) == items(70, 71)
    assert await store.outline("note", "bare") == await store.outline("note", "none") == (0, [])


async def test_a_survey_creates_nothing_and_sees_who_is_there(store_url, tmp_path):
    async def finds(*survey):
        return await choose_store(store_url, lambda: tmp_path).survey() == survey

    assert await finds(None, False) and await finds(None, False)
    await (store := choose_store(store_url, lambda: tmp_path)).open()
    try:
        await store.presence.start(lease=3600)
        await until(lambda: finds(FORMAT, True))
    finally:
        await store.close()
    await until(lambda: finds(FORMAT, False))


async def test_the_indexes_of_a_group_are_listed_with_their_sizes(open_store):
    store = await open_store()
    names = {"a": "line/1", "b": "line/1", "c": "line/2/x", "d": "line", "e": "lines/1", "f": "line0/1"}
    await store.write(*(Write(note(id, **{name: 1}), None) for id, name in names.items()))
    assert await store.sizes("note", "line") == {"line/1": 2, "line/2/x": 1}
    await store.write(Write(note("a", 2, **{"line/3": 1}), 1), Write(note("c"), 1, delete=True))
    assert await store.sizes("note", "line") == {"line/1": 1, "line/3": 1}
    assert await store.sizes("note", "none") == await store.sizes("other", "line") == {}


async def test_a_process_is_seen_to_run_from_its_start_until_its_end(open_store):
    one, other = (await open_store()).presence, (await open_store()).presence
    assert not await other.is_running(one.name)
    await one.start(lease=2)
    await other.start(lease=2)
    await until(lambda: other.is_running(one.name))
    await one.stop()

    async def gone():
        return not await other.is_running(one.name)

    await until(gone)


async def test_writes_are_made_all_or_none(open_store):
    store = await open_store()
    await store.write(Write(note("old"), None))
    new = Write(note("new", next=1), None, items(1), {"page": b"1"})
    for stale in (Write(note("old", 2), None), Write(note("old", 2), 7), Write(note("absent", 2), 1)):
        assert not await store.write(new, stale)
    assert await store.get_many("note", ["new", "absent", "old"]) == [note("old")]
    assert (await store.log("note", "new", 0, 9), await store.count("note", "next")) == ([], 0)
    assert await store.write(new, Write(note("old", 2), 1))


async def test_each_append_is_made_whole_or_refused_by_itself(open_store):
    writer, reader, heard = await open_store(), await open_store(), set()
    reader.watchers["note"] = heard.add
    ids, last = [*IDS, *map(str, range(600))], 2**62 - 1
    await writer.write(
        *(
            Write(note(id, last, expires=4e9, next=1), None, items(1), {"page": b"1"})
            for id in [*ids, "stale"]
        ),
        Write(note("expired", last, expires=1), None),
        Write(Record("other", "absent", last, b""), None),
    )
    added = {id: items(2, 3, data=id.encode()) for id in ["absent", *ids, "expired"]}
    added |= {"0": items(*range(2, 5000)), "1": []}
    appends = [Append(id, last, last + 1, b"\xfe" + id.encode(), more) for id, more in added.items()]
    outcomes = await writer.append("note", [Append("stale", last - 1, 1, b"", items(2)), *appends])
    assert outcomes == [False, False, *[True] * len(ids), False]
    assert await reader.get_many("note", [*added, "stale"]) == [
        *(note(id, last + 1, b"\xfe" + id.encode(), 4e9, next=1) for id in ids),
        note("stale", last, expires=4e9, next=1),
    ]
    for id in [*IDS, "0", "1", "599"]:
        assert await reader.log("note", id, 0, 9999) == items(1) + added[id]
    assert [await reader.log("note", id, 1, 9) for id in ("stale", "absent", "expired")] == [[]] * 3
    assert (await reader.count("note", "next"), await reader.entry("note", "a", "page")) == (
        len(ids) + 1,
        b"1",
    )

    async def heard_of_a_later_write():
        return await writer.write(Write(note("later"), ANY)) and "later" in heard

    await until(heard_of_a_later_write)
    heard.clear()
    assert await writer.append("note", [Append(id, last + 1, 1, b"", []) for id in ids]) == [True] * len(ids)
    await until(lambda: heard >= {*ids})


@pytest.mark.parametrize("expires", [None, 4e9])
async def test_an_append_may_list_its_record_anew(open_store, expires):
    store, ids = await open_store(), ["kept", "moved", "stale", "unlisted"]
    await store.write(*(Write(note(id, expires=expires, next=1, old=1), None) for id in ids))
    appends = [
        Append("kept", 1, 2, b"", items(1)),
        Append("moved", 1, 2, b"", items(1), {"next": 5, "new": 2}),
        Append("stale", 7, 8, b"", items(1), {"next": 5}),
        Append("unlisted", 1, 2, b"", items(1), {}),
    ]
    assert await store.append("note", appends) == [True, True, False, True]
    assert await store.get("note", "moved") == note("moved", 2, b"", expires, next=5, new=2)
    assert [await store.due("note", index, 9, 9) for index in ("next", "old", "new")] == [
        ["kept", "stale", "moved"],
        ["kept", "stale"],
        ["moved"],
    ]
    await store.tidy()
    assert await store.due("note", "next", 9, 9, since=2) == ["moved"]
    await store.write(Write(note("moved"), 2, delete=True))
    assert (await store.count("note", "next"), await store.count("note", "new")) == (2, 0)


async def test_of_rival_writers_one_wins(open_store):
    stores = [await open_store() for _ in range(3)] * 5
    won = await asyncio.gather(
        *(one.write(Write(note(body=b"%d" % n), None)) for n, one in enumerate(stores))
    )
    assert (sum(won), (await stores[0].get("note", "n")).body) == (1, b"%d" % won.index(True))
    assert (
        len(set(await asyncio.gather(*(one.setdefault("k", b"%d" % n) for n, one in enumerate(stores))))) == 1
    )


async def test_a_log_is_cut_at_either_end(open_store):
    store = await open_store()
    await store.write(Write(note(), None, items(*range(1, 10))))
    await store.write(Write(note(revision=2), 1, again := items(6, 7, data=b"again"), trim=2, cut_after=5))
    assert await store.log("note", "n", 2, 99) == items(3, 4, 5) + again
    assert await store.log("note", "n", 3, 2) == items(4, 5)
    assert await store.log("note", "n", 1, 99) == await store.log("note", "n", 7, 99) == []


@pytest.mark.parametrize("cut", [0, 2])
async def test_a_cut_that_starts_in_what_was_trimmed_leaves_none_of_the_old_log(open_store, cut):
    store = await open_store()
    await store.write(Write(note(), None, items(*range(1, 10)), {"event:7": b"kept"}, trim=4))
    await store.write(Write(note(revision=2), 1, items(cut + 1), cut_after=cut))
    left = [item for after in range(9) for item in await store.log("note", "n", after, 1)]
    assert left == items(cut + 1)
    assert await store.entry("note", "n", "event:7") == b"kept"


async def test_a_read_of_a_log_is_bounded_in_bytes(open_store):
    store, large = await open_store(), items(1, 2, 3, data=b"x" * LOG_BYTES_READ)
    await store.write(Write(note(), None, large))
    assert await store.log("note", "n", 1, 99) == large[1:2]


async def test_entries_are_read_by_their_prefix_and_removed(open_store):
    store, steps = await open_store(), {f"step:{number}": b"\xff%d" % number for number in range(2500)}
    await store.write(
        Write(note(), None, entries=steps | {"step": b"", "steq:1": b"", "a:step:1": b"", "step:": b""})
    )
    await store.write(Write(note(revision=2), 1, entries={"step:": None, "never": None}))
    assert await store.entries("note", "n", "step:") == steps
    assert await store.entries("note", "other", "step:") == {}


async def test_what_has_expired_is_absent_and_leaves_nothing_to_its_successor(open_store):
    store = await open_store()
    soon = await store.now() + 0.5
    await store.write(*(Write(note(id, expires=soon, ann=0), None, items(1), {"page": b"1"}) for id in "abc"))
    assert await store.write(
        Write(kept := note("c", 2, ann=0), ANY), Write(Record.value("k", b"", math.inf), None)
    )

    async def gone():
        return await store.get("note", "a") is None

    await until(gone)
    assert await store.find("note", "ann", None, 9) == [one async for one in store.scan("note")] == [kept]
    assert not await store.write(Write(note("a", 2), 1))
    assert await store.write(Write(note("a", 3, bob=0), None))
    assert (await store.log("note", "a", 0, 9), await store.entry("note", "a", "page")) == ([], None)

    async def tidied():
        await store.tidy()
        return await store.due("note", "ann", 0, 9) == ["c"]

    await until(tidied)
    assert (await store.log("note", "b", 0, 9), await store.entry("note", "b", "page")) == ([], None)
    assert await store.count("note", "bob") == 1 and await store.get(VALUE, "k")


async def test_indexes_follow_their_records(open_store):
    store, model, rng = await open_store(), {}, random.Random(15)
    for revision in range(1, 200):
        id = rng.choice(IDS)
        choices = {"next": rng.choice([rng.randrange(1, 99) / 4, math.inf]), rng.choice(["ann", "bob"]): 0}
        model[id] = {name: at for name, at in choices.items() if rng.random() < 0.7}
        write = Write(note(id, revision, **model[id]), ANY, delete=rng.random() < 0.1)
        assert await store.write(write)
        model[id] = {} if write.delete else model[id]
        timed = sorted((listed["next"], id) for id, listed in model.items() if "next" in listed)
        assert await store.count("note", "next") == len(timed)
        assert await store.due("note", "next", 20, 3) == [id for at, id in timed if at <= 20][:3]
        before = rng.choice([None, *IDS])
        owned = [id for id, listed in model.items() if "ann" in listed and (before is None or id < before)]
        assert [one.id for one in await store.find("note", "ann", before, 2)] == sorted(owned)[::-1][:2]


async def test_a_scan_reaches_every_record_of_its_kind(open_store):
    store, ids = await open_store(), {str(number) for number in range(2500)}
    await store.write(*(Write(note(id), None) for id in ids), Write(Record("notes", "x", 1, b""), None))
    assert {record.id async for record in store.scan("note")} == ids


async def test_counters_are_shared(open_store, stack, tmp_path):
    counters = [(await open_store()).counters(lambda: tmp_path) for _ in range(2)]
    for one in counters:
        stack.push_async_callback(one.close)
    taken = await asyncio.gather(*(one.take([Claim(parse("3/day"), "ann")], True) for one in counters * 4))
    assert sum(room for room, _ in taken) == 3


async def test_a_process_hears_of_its_own_write_if_the_caller_left_before_it_was_made(open_store):
    store, other, heard = await open_store(), await open_store(), []
    store.watchers["note"] = heard.append

    async def heard_after(id):
        return await other.write(Write(note(id), ANY)) and id in heard

    await until(lambda: heard_after("first"))
    assert await store.write(Write(note("awaited"), None))
    left = asyncio.ensure_future(store.write(Write(note("left"), ANY)))
    await asyncio.sleep(0)
    left.cancel()
    await asyncio.wait([left])
    assert await store.write(Write(note("left", 2), ANY))  # in case the first was never sent
    await until(lambda: heard_after("last"))
    assert "left" in heard and "awaited" not in heard
