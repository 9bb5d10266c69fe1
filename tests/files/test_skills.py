"""What a skill can do with files, and the ways in which one reaches it."""

import asyncio
import io
import sqlite3
import threading
import zipfile
from collections.abc import AsyncIterator

import pytest

from agentserve import Agent, Blob, Context, File, Principal, Problem, Signal, SyncContext, skill
from agentserve.testing import TestClient
from tests.support.files_app import bearer, by_name, digest, shout
from tests.support.waiting import until

INLINE = {"data": "aGVsbG8=", "name": "a.txt"}


async def later():
    yield b"he"
    yield "llo"


def sources(tmp_path):
    (path := tmp_path / "given.txt").write_bytes(b"hello")
    return [
        *(b"hello", bytearray(b"hello"), path, str(path), io.BytesIO(b"hello"), io.StringIO("hello")),
        *(iter([b"he", "llo"]), [memoryview(b"hello")], later(), File(data=b"hello")),
    ]


@pytest.mark.parametrize("task", [False, True])
async def test_every_kind_of_source(tmp_path, task):
    @skill(task=task)
    async def on_loop(ctx: Context) -> list[bytes]:
        blobs = [await ctx.files.put(source) for source in sources(tmp_path)]
        return [await blob.read() for blob in [*blobs, await ctx.files.put(blobs[0])]]

    @skill(task=task)
    def blocking(ctx: SyncContext) -> list[bytes]:
        blobs = [ctx.files.put(source) for source in sources(tmp_path)]
        return [blob.open().read() for blob in [*blobs, ctx.files.put(blobs[0])]]

    async with TestClient(Agent("a", skills=[on_loop, blocking])) as client:
        for name in ("on_loop", "blocking"):
            assert await client.call(name, returns=list[bytes]) == [b"hello"] * 11


async def test_a_source_that_fails_stores_nothing(folder_place):
    def broken():
        yield bytes(9_000_000)
        raise KeyError("midway")

    async def store(what: str, ctx: Context) -> Blob:
        return await ctx.files.put({"broken": broken(), "text": "some text", "number": 5}[what])

    async with TestClient(skill(store), files=folder_place.name) as client:
        for what, said in [("broken", "midway"), ("text", "text.encode()"), ("number", "not int")]:
            with pytest.raises(Problem) as caught:
                await client.call("store", {"what": what})
            cause = caught.value.__cause__
            assert said in f"{cause} {getattr(cause, '__notes__', '')}"
        assert not folder_place.ids()


async def test_a_sync_source_stays_on_the_skills_thread_and_an_open_file_can_seek(place):
    @skill(task=True)
    def export(ctx: SyncContext) -> list[str]:
        database = sqlite3.connect(":memory:")
        rows = ctx.files.put(row[0] for row in database.execute("select 'a' union all select 'b'"))
        database.close()
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as writing:
            writing.writestr("padding", bytes(5_000_000))
            writing.writestr("rows", rows.open().read())
        found = []
        with zipfile.ZipFile(ctx.files.put(archive.getvalue()).open()) as reading:
            (thread := threading.Thread(target=lambda: found.append(reading.read("rows").decode()))).start()
            thread.join()
        return found

    async with TestClient(export, files=place.name) as client:
        assert await client.call("export") == ["ab"]


async def test_a_blocking_read_on_the_loop_says_what_to_do():
    async def read(source: Blob) -> str:
        with source.open() as file:
            with pytest.raises(RuntimeError, match="on a thread"):
                file.read()
            return (await asyncio.to_thread(file.read)).decode()

    async with TestClient(skill(read)) as client:
        assert await client.call("read", {"source": INLINE}) == "hello"


async def test_a_cancelled_put_leaves_nothing(place):
    def endless():
        while True:
            yield bytes(100_000)

    @skill(task=True)
    def fill(ctx: SyncContext) -> Blob:
        return ctx.files.put(endless())

    async with TestClient(fill, files=place.name) as client:
        task = await client.submit("fill")
        await until(place.ids)
        await task.cancel()
        await until(lambda: not place.ids())


async def test_a_skill_cannot_be_led_to_read_anothers_file(site):
    async def trusting(value: dict, ctx: Context) -> str:
        await ctx.files.delete(value["id"])
        return (await Blob(**value).read()).decode()

    web = await site(Agent("docs", skills=[trusting, digest], auth=by_name))
    blob = await web.upload()
    response = await web.post("/docs/trusting", json={"value": blob | {"url": None}}, headers=bearer("bob"))
    assert (response.status_code, (await web.get(f"/-/files/{blob['id']}")).content) == (404, b"hello")


async def test_a_child_at_an_open_skill_reads_and_stores_for_its_parents_caller(site, folder_place):
    @skill(task=True, resume=True)
    async def parent(source: Blob, ctx: Context) -> list[Blob]:
        made = await ctx.call("inner/shout", {"source": source}, returns=Blob)
        assert made.url is None
        return [made, await ctx.files.put(made, name="copy.txt")]

    inner = Agent("inner", skills=[skill(task=True, resume=True)(shout)])
    web = await site([Agent("docs", skills=[parent], auth=by_name), inner], files=folder_place.name)
    task = (await web.post("/docs/parent", json={"source": await web.upload()})).json()
    for blob in (await web.reached(task, "succeeded"))["result"]:
        assert (await web.get(blob["url"])).content == b"HELLO"
        assert (await web.get(f"/-/files/{blob['id']}", headers=bearer("bob"))).status_code == 404
    assert (await web.delete("/-/me")).status_code == 204
    assert not folder_place.ids()


async def test_an_answer_and_anothers_signal_bring_files(site):
    async def scoped(credentials):
        return Principal(credentials.bearer, ["sign"] if credentials.bearer == "notary" else [])

    @skill(task=True, resume=True, signals={"signed": Signal(Blob, scope="sign")})
    async def contract(ctx: Context) -> tuple[str, Blob]:
        receipt, signed = await ctx.ask("The receipt?", Blob), await ctx.wait_for("signed")
        return (await receipt.read() + await signed.read()).decode(), signed

    web = await site(Agent("docs", skills=[contract], auth=scoped))
    own, theirs = await web.upload(b"receipt "), await web.upload(b"signed", headers=bearer("notary"))
    task = await web.reached((await web.post("/docs/contract")).json(), "input-required")
    path, asked = f"/tasks/{task['id']}", task["question"]["id"]

    async def send(what, blob, name):
        members = {"question": asked, "name": "signed", "data": {"id": blob["id"]}}
        return (await web.post(f"{path}/{what}", json=members, headers=bearer(name))).status_code

    assert [await send("answer", blob, "alice") for blob in (theirs, own, own)] == [404, 200, 200]
    assert [await send("signal", blob, "notary") for blob in (own, theirs)] == [404, 200]
    text, signed = (await web.reached(task, "succeeded"))["result"]
    assert (text, (await web.get(signed["url"])).content) == ("receipt signed", b"signed")
    assert (await web.delete(f"/-/files/{theirs['id']}")).status_code == 404


async def test_an_input_stream_and_a_live_answer_bring_files():
    async def join(files: AsyncIterator[Blob], ctx: Context) -> str:
        blobs = [*[blob async for blob in files], await ctx.ask("One more?", Blob)]
        return b" ".join([await blob.read() for blob in blobs]).decode()

    async with TestClient(skill(join)) as client:
        joined = await client.call("join", {"files": [INLINE]}, on_ask=lambda _: INLINE)
        assert joined == "hello hello"


async def test_chunks_and_tasks_get_new_urls_that_are_never_stored(site, tmp_path):
    web = await site()
    task = (await web.post("/docs/pages", json={"count": 2}, headers={"prefer": "respond-async"})).json()
    await web.reached(task, "succeeded")

    async def urls(name):
        events = await web.get(f"/tasks/{task['id']}/events", headers=bearer(name))
        return [piece.partition('"')[0] for piece in events.text.split('"url":"')[1:]]

    first = await urls("alice")
    web.server.runtime.dispatcher.skip(4000)
    assert [(await web.get(url)).status_code for url in first] == [403, 403]
    for name in ("alice", "op"):
        assert [(await web.get(url)).text for url in await urls(name)] == ["page 0", "page 1"]
    assert not any(b"signature=" in path.read_bytes() for path in (tmp_path / "state").glob("tasks.db*"))


def test_a_stored_file_is_named_by_its_blob_or_its_id():
    async def keep(ctx: Context) -> list[bool]:
        blob = await ctx.files.put(b"kept")
        named = (blob, blob.id)
        found = [await ctx.files.get(file) == blob for file in named]
        return found + [f"/-/files/{blob.id}?" in await ctx.files.url(file) for file in named]

    with TestClient(Agent("a", skills=[keep])) as client:
        assert client.call("keep") == [True] * 4
