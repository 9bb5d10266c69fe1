"""`ctx.memory`, on every store."""

import asyncio
import subprocess
import sys
from datetime import date
from typing import Any

import pytest
from pydantic import BaseModel

from agentserve import Agent, Context, Principal, Problem, SyncContext, skill
from tests.support.wires.http import http_client


class Taste(BaseModel):
    drink: str
    since: date


async def put(key: str, value: Any, ctx: Context) -> None:
    await ctx.memory.set(key, value)


async def get(key: str, ctx: Context) -> Any:
    return await ctx.memory.get(key, "nothing")


async def forget(key: str, ctx: Context) -> None:
    await ctx.memory.delete(key)


async def everything(ctx: Context) -> list:
    return await ctx.memory.items()


SKILLS = (put, get, forget, everything)


async def test_it_is_one_callers_at_one_agent_in_any_conversation(talker):
    ann = await talker(*SKILLS, others=[Agent("bank", skills=SKILLS)])
    keys = ["", "a\nb", "a:*", "tea", "é\0"]
    for key in reversed(keys):
        await ann.call("shop/put", {"key": key, "value": None if key == "tea" else [key]})
    await ann.client.restart()
    assert await ann.call("shop/everything", conversation="d") == [
        [key, None if key == "tea" else [key]] for key in keys
    ]
    assert await ann.call("shop/get", {"key": "tea"}) is None
    assert await ann.call("bank/get", {"key": "tea"}) == "nothing"
    for other in ("bob", Principal("alice", tenant="other")):
        assert await ann.call("shop/everything", principal=other) == []
    for key in [*keys, "never set"]:
        await ann.call("shop/forget", {"key": key})
    assert [record async for record in (await ann.runtime()).store.scan("memory")] == []
    with pytest.raises(Problem, match=r"403.*ctx\.memory.*credentials"):
        await ann.client.call("shop/everything")


async def test_blocking_code_and_types(talker):
    def taste(ctx: SyncContext) -> list:
        memory = ctx.memory
        memory.set("\ud800", Taste(drink="tea", since=date(2020, 1, 2)))
        assert memory.get("\ud800", returns=Taste).since.year == 2020
        with pytest.raises(Problem, match=r"409.*Set it anew"):
            memory.get("\ud800", returns=int)
        with pytest.raises(TypeError, match="string"):
            memory.get(1)
        with pytest.raises(ValueError, match="JSON"):
            memory.set("lock", object())
        [(key, value)] = memory.items()
        memory.delete(key)
        return [value, memory.get(key, 7, returns=int)]

    ann = await talker(taste)
    expected = [{"drink": "tea", "since": "2020-01-02"}, 7]
    assert await ann.call("taste") == expected == await (await ann.submit("taste")).result()


async def test_limits_and_expiry(talker):
    ann = await talker(*SKILLS, max_memory_keys=2, max_memory_value=100, memory_retention=1000)
    for key in "aba":
        await ann.call("put", {"key": key, "value": 1})
    for key, value, cause in [
        ("c", 1, "409.*max_memory_keys"),
        ("a", "x" * 100, "413.*max_memory_value"),
        ("k" * 100, 1, "413.*max_memory_value"),
    ]:
        with pytest.raises(Problem, match=cause):
            await ann.call("put", {"key": key, "value": value})
    await ann.client.advance(900)
    await ann.call("put", {"key": "b", "value": 2})
    await ann.client.advance(900)
    assert await ann.call("everything") == [["a", 1], ["b", 2]]
    await ann.client.advance(101)
    await ann.call("put", {"key": "c", "value": 3})
    assert await ann.call("everything") == [["c", 3]]


async def test_two_replicas_lose_no_set_and_keep_to_the_cap(talker):
    replicas = [await talker(*SKILLS, max_memory_keys=50) for _ in range(2)]
    sets = (replicas[n % 2].call("put", {"key": str(n), "value": n}) for n in range(60))
    outcomes = await asyncio.gather(*sets, return_exceptions=True)
    kept = {str(n): n for n, outcome in enumerate(outcomes) if outcome is None}
    assert len(kept) == 50 and dict(await replicas[0].call("everything")) == kept


async def test_a_rerun_neither_reads_nor_writes_again(talker):
    @skill(task=True, resume=True)
    async def count(ctx: Context) -> int:
        await ctx.memory.set("n", n := await ctx.memory.get("n", 0) + 1)
        await ctx.ask("Go on?")
        return n

    ann = await talker(count, *SKILLS)
    await ann.parked(task := await ann.submit("count"))
    await ann.call("put", {"key": "n", "value": 40})
    await task.answer("yes")
    assert (await task.result(), await ann.call("get", {"key": "n"})) == (1, 40)
    assert [step["name"] for step in await task.steps()][:2] == ["memory.get", "memory.set"]


async def test_a_development_servers_callers_are_one_person(serve):
    server = await serve(Agent("shop", skills=SKILLS), local_operator=True, no_tls=True)
    async with http_client(server) as web:
        await web.post("/shop/put", json={"key": "k", "value": 1})
        assert (await web.post("/shop/everything")).json() == [["k", 1]]


def test_a_server_that_does_not_use_it_does_not_import_it():
    program = """
import sys
from agentserve import Agent, Context
from agentserve.testing import TestClient
async def ping(ctx: Context) -> int: return 1
with TestClient(Agent("a", skills=[ping])) as client: client.call("ping")
assert not {"agentserve.conversations.memory", "agentserve.conversations.erasure"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
