"""Files go with the last thing that holds them, and not before."""

import asyncio
from datetime import timedelta

import pytest

from agentserve import Agent, Blob, Context, Principal, Problem, Signal, skill
from agentserve.server.features.files import file_service
from agentserve.testing import TestClient
from tests.support.files_app import bearer, by_name, docs
from tests.support.waiting import until

ALICE = Principal("alice")
INLINE = {"data": "aGVsbG8="}
DAY = 24 * 3600


async def skip(web, seconds):
    runtime = web.server.runtime
    runtime.dispatcher.skip(seconds)
    await runtime.tasks.timers.sweep()
    await runtime.services["files"].sweep()


async def test_an_upload_that_nothing_takes_expires(site, place):
    web = await site(files=place.name, file_retention=0.5)
    blob = await web.upload()
    await until(lambda: not place.ids())
    assert (await web.get(f"/-/files/{blob['id']}")).status_code == 404


async def test_a_parked_task_keeps_its_files_and_its_expiry_removes_them(site, place, store_url):
    web = await site(files=place.name, store=store_url, park_after=0.01, question_timeout=90 * DAY)
    source, spare = await web.upload(), await web.upload()
    task = (await web.post("/docs/review", json={"source": source})).json()
    question = (await web.reached(task, "input-required"))["question"]

    async def is_parked():
        return (await web.server.runtime.tasks.repository.load(task["id"])).parked

    await until(is_parked)
    await skip(web, 30 * DAY)
    await until(lambda: spare["id"] not in place.ids())
    held = place.ids()
    await web.post(f"/tasks/{task['id']}/answer", json={"question": question["id"], "data": True})
    assert (await web.reached(task, "succeeded"))["result"] == "hello, draft of hello"
    assert place.ids() == held and len(held) == 2  # and the rerun stored no second draft
    await skip(web, 8 * DAY)
    await until(lambda: not place.ids())


async def test_a_file_goes_with_its_last_holder(site, folder_place, store_url):
    web = await site(files=folder_place.name, store=store_url)
    source, talk = await web.upload(), {"x-conversation-id": "c"}
    tasks = [(await web.post("/docs/shout", json={"source": source})).json() for _ in range(2)]
    await web.post("/docs/keep", json={"source": source}, headers=talk)
    for task in tasks:
        result = (await web.reached(task, "succeeded"))["result"]
        await web.delete(f"/tasks/{task['id']}")
        await until(lambda: result["id"] not in folder_place.ids())  # noqa: B023
    await skip(web, 3 * DAY)
    first, _ = (await web.post("/docs/keep", json={"source": INLINE}, headers=talk)).json()
    assert (await web.get(first["url"])).content == b"hello"
    await web.delete("/-/conversations/c")
    await until(lambda: not folder_place.ids())


async def test_a_conversations_own_expiry_removes_its_files(site, folder_place):
    web = await site(files=folder_place.name, conversation_retention=1)
    assert len((await web.post("/docs/keep", json={"source": INLINE})).json()) == 1
    await until(lambda: not folder_place.ids())


async def test_another_caller_can_neither_prolong_nor_end_a_file(site, folder_place):
    web = await site(files=folder_place.name)
    blob, bob = await web.upload(), bearer("bob") | {"prefer": "respond-async"}
    tasks = [(await web.post("/docs/echo", json={"value": blob}, headers=bob)).json() for _ in range(2)]
    assert (await web.delete(f"/tasks/{tasks[0]['id']}", headers=bob)).status_code == 204
    await skip(web, 60)
    assert folder_place.ids() == {blob["id"]}
    await skip(web, DAY)
    await until(lambda: not folder_place.ids())


async def test_erasure_removes_the_callers_bytes_at_once(site, place, store_url):
    web = await site(files=place.name, store=store_url)
    await web.upload()
    theirs = await web.upload(headers=bearer("bob"))
    await web.reached((await web.post("/docs/review", json={"source": INLINE})).json(), "input-required")
    assert (await web.delete("/-/me")).status_code == 204
    assert place.ids() == {theirs["id"]}
    store = web.server.runtime.store
    assert [
        len([each async for each in store.scan(kind)]) for kind in ("file", "file-hold", "file-usage")
    ] == [1, 0, 1]


async def test_a_retry_memory_and_a_schedule_each_hold_files(folder_place):
    seen = []

    @skill(task=True, resume=True)
    async def flaky(source: Blob, ctx: Context) -> str:
        made = await ctx.files.put(b"made ")
        await ctx.step("fail once", lambda: seen.append(0) or 1 / (len(seen) - 1))
        await ctx.sleep(timedelta(days=20))
        return (await made.read() + await source.read()).decode()

    async def remember(ctx: Context, source: Blob | None = None) -> bytes:
        if source is not None:
            await ctx.memory.set("avatar", source)
        return await (await ctx.memory.get("avatar", returns=Blob)).read()

    @skill(task=True, schedulable=True)
    async def monthly(source: Blob) -> None:
        seen.append(await source.read())

    agent = Agent("a", skills=[flaky, remember, monthly], auth=by_name)
    async with TestClient(agent, files=folder_place.name, principal=ALICE) as client:
        failed = await client.submit("flaky", {"source": INLINE})
        with pytest.raises(Problem):
            await failed.result()
        retry = await failed.retry()
        await failed.delete()
        await client.call("remember", {"source": INLINE})
        await client.create_schedule("monthly", {"source": INLINE}, every=timedelta(days=15))
        await client.advance(timedelta(days=3))
        await client.advance(timedelta(days=18))
        assert await retry.result() == "made hello"
        assert (await client.call("remember", returns=bytes), seen[2:]) == (b"hello", [b"hello"])


async def test_a_chunk_holds_the_file_that_it_names(folder_place):
    made, go_on = [], asyncio.Event()

    async def make(ctx: Context) -> None:
        made.append(await ctx.files.put(b"x"))

    @skill(task=True, chunks=Blob)
    async def show(ctx: Context) -> None:
        await ctx.emit(made[0])
        await go_on.wait()  # or the task's end would be stored with it

    async with TestClient(Agent("a", skills=[make, show]), files=folder_place.name) as client:
        await client.call("make")
        task = await client.submit("show")
        async for _ in task.stream():
            go_on.set()
        await client.advance(timedelta(days=3))
        assert folder_place.ids() == {made[0].id}
        await task.delete()
        await until(lambda: not folder_place.ids())


async def test_a_server_that_declares_no_blob_still_removes_what_it_stored(folder_place, tmp_path):
    async def make(ctx: Context) -> str:
        return (await ctx.files.put(b"x")).id

    async with TestClient(skill(make), state_dir=tmp_path) as client:
        made = await client.call("make")
        assert folder_place.ids() == {made}
        await client.restart()
        await client.advance(timedelta(days=2))
        await until(lambda: not folder_place.ids())


async def test_a_blob_that_is_deleted_under_a_task_fails_it_clearly(site):
    web = await site(docs)
    source = await web.upload()
    task = await web.reached(
        (await web.post("/docs/review", json={"source": source})).json(), "input-required"
    )
    await web.delete(f"/-/files/{source['id']}")
    await web.post(f"/tasks/{task['id']}/answer", json={"question": task["question"]["id"], "data": True})
    assert "no such file" in (await web.reached(task, "failed"))["error"]["detail"]


async def test_memory_lets_go_of_a_file_that_it_no_longer_names(folder_place, store_url):
    async def remember(ctx: Context, source: Blob) -> str:
        await ctx.memory.set("avatar", source)
        return source.id

    agent = Agent("a", skills=[remember], auth=by_name)
    async with TestClient(agent, files=folder_place.name, store=store_url, principal=ALICE) as client:
        _, latest = [await client.call("remember", {"source": INLINE}) for _ in range(2)]
        await client.advance(timedelta(days=2))
        await until(lambda: folder_place.ids() == {latest})


async def test_a_task_that_takes_a_file_as_it_is_being_swept_keeps_it(
    site, folder_place, store_url, monkeypatch
):
    web = await site(files=folder_place.name, store=store_url)
    source, second = await web.upload(), []
    first = await web.reached((await web.post("/docs/shout", json={"source": source})).json(), "succeeded")
    files = file_service(web.server.runtime).repository
    erase, swept = files.erase_if_unchanged, asyncio.Event()

    async def submit_first(stored):
        if stored.id != source["id"] or second:
            return await erase(stored)
        second.append(
            await web.post("/docs/echo", json={"value": source}, headers={"prefer": "respond-async"})
        )
        erased = await erase(stored)
        swept.set()
        return erased

    monkeypatch.setattr(files, "erase_if_unchanged", submit_first)
    await web.delete(f"/tasks/{first['id']}")
    await swept.wait()
    assert (await web.get(f"/-/files/{source['id']}")).content == b"hello"
    assert second[0].status_code == 202


async def test_a_task_is_refused_if_its_file_goes_before_it_is_stored(site, folder_place, store_url):
    web = await site(files=folder_place.name, store=store_url)
    source = await web.upload()

    async def delete(call, task):
        await web.delete(f"/-/files/{source['id']}")

    web.server.runtime.tasks.preparers.append(delete)
    response = await web.post("/docs/shout", json={"source": source})
    assert (response.status_code, (await web.get("/tasks")).json()["tasks"]) == (404, [])


async def test_many_tasks_take_one_file_at_once(site, folder_place, store_url):
    web = await site(files=folder_place.name, store=store_url)
    source = await web.upload()
    replies = await asyncio.gather(*(web.post("/docs/review", json={"source": source}) for _ in range(12)))
    assert [reply.status_code for reply in replies] == [202] * 12
    assert await web.server.runtime.store.count("file-hold", f"of:{source['id']}") == 12


async def test_a_retry_keeps_the_files_that_others_gave_to_the_failed_task(site, folder_place):
    async def scoped(credentials):
        return Principal(credentials.bearer, ["sign"] if credentials.bearer == "notary" else [])

    tries = []

    @skill(task=True, resume=True, signals={"signed": Signal(Blob, scope="sign")})
    async def contract(ctx: Context) -> str:
        signed = await ctx.wait_for("signed")
        await ctx.step("fail once", lambda: tries.append(0) or 1 / (len(tries) - 1))
        await ctx.ask("Go on?", bool)
        return (await signed.read()).decode()

    web = await site(Agent("docs", skills=[contract], auth=scoped), files=folder_place.name)
    theirs, failed = await web.upload(headers=bearer("notary")), (await web.post("/docs/contract")).json()
    path = f"/tasks/{failed['id']}"
    await web.post(f"{path}/signal", json={"name": "signed", "data": theirs}, headers=bearer("notary"))
    await web.reached(failed, "failed")
    retry = await web.reached((await web.post(f"{path}/retry")).json(), "input-required")
    await web.delete(path)
    await skip(web, 60)
    await web.post(f"/tasks/{retry['id']}/answer", json={"question": retry["question"]["id"], "data": True})
    assert (await web.reached(retry, "succeeded"))["result"] == "hello"


async def test_a_retry_reaches_a_child_at_an_open_skill_that_has_its_callers_file(site):
    tries = []

    @skill(task=True, resume=True)
    async def child(source: Blob, ctx: Context) -> str:
        await ctx.step("fail once", lambda: tries.append(0) or 1 / (len(tries) - 1))
        return (await source.read()).decode()

    @skill(task=True, resume=True)
    async def parent(source: Blob, ctx: Context) -> str:
        return await ctx.call("open/child", {"source": source})

    web = await site([Agent("docs", skills=[parent], auth=by_name), Agent("open", skills=[child])])
    failed = await web.reached((await web.post("/docs/parent", json={"source": INLINE})).json(), "failed")
    retry = await web.post(f"/tasks/{failed['id']}/retry")
    assert retry.is_success, retry.text
    assert (await web.reached(retry.json(), "succeeded"))["result"] == "hello"
