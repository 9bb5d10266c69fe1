"""The agents that the tests of replay kill. Effects and gates are files in the server's folder."""

import array
import asyncio
import json
import os
import time
from collections import Counter
from pathlib import Path

import numpy

from agentserve import Agent, Context, SyncContext
from tests.support.workflows import Basket, Effect, World, workflow_agent

probe = Agent("probe")
WORDS = ["Once ", "upon ", "a ", "time."]


def effect(run, word):
    with open(f"{run}.effects", "a") as file:
        file.write(json.dumps(word) + "\n")


def effects(run, folder=Path()):
    path = folder / f"{run}.effects"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


async def gate(run, name="open"):
    Path(f"{run}.waits").touch()
    while not os.path.exists(name):
        await asyncio.sleep(0.02)


def blocking_gate(run, name="open"):
    Path(f"{run}.waits").touch()
    while not os.path.exists(name):
        time.sleep(0.02)


class FileWorld(World):
    """Stops at a gate where a run in one process would ask."""

    def __init__(self, run):
        super().__init__(*json.loads(Path(f"{run}.json").read_text()))
        self.run, self.attempts = run, os.path.exists("open")
        self.effects = [Effect(*each) for each in effects(run)]

    def do(self, lane, what):
        count = super().do(lane, what)
        effect(self.run, next(each for each in reversed(self.effects) if each.what == what))
        return count

    def completed(self, path, lane):
        if not lane:
            effect(f"{self.run}.alone", path)

    def wait(self, ctx):
        return ctx.step("gate", blocking_gate if isinstance(ctx, SyncContext) else gate, self.run)


class Worlds(dict):
    def __missing__(self, run):
        return self.setdefault(run, FileWorld(run))


class Declined(Exception):
    pass


resumable = probe.skill(task=True, resume=True)


@resumable
async def scratch(run: str, ctx: Context) -> None:
    async def use():
        await gate(run)
        effect(run, "use")

    await ctx.step("create", effect, run, "create")
    try:
        await ctx.step("use", use)
    finally:
        await ctx.step("delete", effect, run, "delete")


@resumable
async def pay(run: str, ctx: Context) -> str:
    def card():
        if not os.path.exists("open"):
            raise Declined
        effect(run, "card")

    try:
        await ctx.step("card", card)
        way = "card"
    except Declined:
        await ctx.step("invoice", effect, run, "invoice")
        way = "invoice"
    await ctx.step("gate", gate, run)
    return way


@resumable
async def slow(run: str, ctx: Context) -> None:
    async def work():
        effect(run, "begin")
        await gate(run, "draining")
        effect(run, "end")

    await ctx.step("work", work)
    await ctx.step(
        "next", lambda: effect(run, "next" if os.path.exists("open") else "next, during the drain")
    )


@resumable
def slow_sync(run: str, ctx: SyncContext) -> None:
    def work():
        effect(run, "begin")
        blocking_gate(run, "draining")
        effect(run, "end")

    ctx.step("work", work)
    ctx.step("next", lambda: effect(run, "next" if os.path.exists("open") else "next, during the drain"))


@resumable
async def child(run: str, ctx: Context) -> str:
    await ctx.step("book", effect, run, "book")
    await ctx.step("gate", gate, run)
    await ctx.step("ship", effect, run, "ship")
    return "shipped"


@resumable
async def parent(run: str, ctx: Context) -> str:
    return await ctx.call("probe/child", {"run": run})


@resumable
async def keyed_parent(run: str, ctx: Context) -> str:
    return await ctx.call("probe/child", {"run": run}, idempotency_key=ctx.task_id)


@resumable
async def subtotals(run: str, ctx: Context) -> list[int]:
    holding = {"basket": Basket, "array": lambda items: array.array("i", items), "numpy": numpy.array}[run]
    done = asyncio.Event()

    def add(values):
        effect(run, "add")
        return int(sum(getattr(values, "items", values)))

    async def later():
        await ctx.step("wait", lambda: done.wait())
        return await ctx.step("subtotal", add, holding([1, 2]))

    async def sooner():
        await asyncio.sleep(0.3)
        total = await ctx.step("subtotal", add, holding([100, 200]))
        done.set()
        return total

    totals = await asyncio.gather(later(), sooner())
    await ctx.step("gate", gate, run)
    return list(totals)


@probe.skill(task=True, resume=True, chunks=str)
async def story(run: str, ctx: Context) -> dict[str, int]:
    async def model():
        effect(run, "model")
        for word in WORDS:
            await ctx.emit(word)
        return "".join(WORDS)

    text = await ctx.step("model", model)
    await ctx.step("gate", gate, run)
    await ctx.emit(" The end.")
    return {"words": Counter(text)[" "] + 1}


agents = [probe, workflow_agent(Worlds())]
