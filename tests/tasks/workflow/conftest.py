import asyncio
import json
from functools import partial
from inspect import isfunction

import pytest

from agentserve import Agent, Call, skill
from agentserve.core.calls import discard
from agentserve.testing import TestClient
from tests.support.waiting import until


class Host:
    """Serves functions as resumable tasks, and interrupts them."""

    def __init__(self, client, tasks):
        self.client = client
        self._tasks = tasks

    async def record(self, task):
        return await (await self._tasks()).repository.load(task.id)

    async def operate(self, op, key=None, principal=None, **operands):
        """An operation's result, or its Problem."""
        call = Call(
            None, None, json.dumps(operands).encode(), {"idempotency-key": key} if key else {}, "test"
        )
        call.op, call.principal = op, principal
        event = await (await self.client._host.runtime()).dispatcher.dispatch(call, discard)
        return event.problem or event.value

    async def asked(self, task):
        async def has_asked():
            return await task.status() == "input-required"

        await until(has_asked)

    async def parked(self, task):
        """Parks the task, once it only waits."""

        async def is_parked():
            if (await self.record(task)).idle:
                await self.client.advance(1)
            record = await self.record(task)
            assert not record.finished, await task.get()
            return record.suspended and not record.runnable

        await until(is_parked, timeout=120)

    async def rerun(self, name, answer=""):
        """The result of a skill that asks one question, before which it is parked."""
        task = await self.client.submit(name)
        await self.parked(task)
        await task.answer(answer)
        return await task.result()

    async def restart_and(self, act):
        """Calls `act` once the drain has begun."""
        worker = (await self._tasks()).worker
        restart = asyncio.ensure_future(self.client.restart())
        await until(lambda: worker.scheduler.stopped)
        act()
        await restart

    async def unwound(self, task):
        async def has_unwound():
            record = await self.record(task)
            return record.finished and record.lease is None and not record.ready

        await until(has_unwound)

    async def log(self, task):
        """The events that are the skill's own, or void them."""
        return [
            data if kind == "chunk" else kind
            async for kind, data, _ in task.watch()
            if kind in ("chunk", "progress", "restarted", "truncated")
        ]


def is_skill(function):
    return hasattr(function, "__agentserve_skill__")


@pytest.fixture(autouse=True)
def own_skills(request):
    """A module's function is a skill for this test alone, since another may serve it with other options."""
    plain = {each for each in vars(request.module).values() if isfunction(each) and not is_skill(each)}
    for function in plain:
        request.addfinalizer(partial(vars(function).pop, "__agentserve_skill__", None))


@pytest.fixture
def host(stack, store_url):
    async def start(*functions, options=(), **settings):
        options = {"task": True, "resume": True, **dict(options)}
        marked = [each if is_skill(each) else skill(each, **options) for each in functions]
        settings = {"store": store_url, "park_after": 1, **settings}
        client = await stack.enter_async_context(TestClient(Agent("sample", skills=marked), **settings))

        async def tasks():
            return (await client._host.runtime()).tasks

        return Host(client, tasks)

    return start
