import contextlib

import pytest

from agentserve import Agent, Server
from agentserve.core.calls import Call
from agentserve.core.values import jsontext
from agentserve.storage.contract import StoreError


class Node:
    """A server without listeners, called through its dispatcher."""

    def __init__(self, server):
        self.stack = contextlib.AsyncExitStack()
        self.server = server

    async def send(self, name, /, meta=None, events=None, **members):
        is_op = name.startswith("task.")
        call = self.call = Call(None, None if is_op else name, jsontext.dumps(members), meta or {}, "test")
        call.op = name if is_op else "call"

        async def emit(event):
            (events if events is not None else []).append(event)

        return (await self.dispatcher.dispatch(call, emit)).value

    async def submit(self, name, /, meta=None, **params):
        return (await self.send(name, meta, **params))["id"]

    async def settled(self, task, meta=None):
        return await self.send("task.get", {"prefer": "wait=60", **(meta or {})}, task=task)

    async def kinds(self, task):
        events = await self.engine.repository.events(task, 0, 1000)
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        return [event.kind for event in events if event.kind != "status"]

    async def parked(self, task):
        record = await self.engine.repository.load(task)
        return record.question is not None and record.lease is None and not self.engine.worker.attempts

    async def cut_off(self):
        """From now on it writes nothing, which to the others is the same as its death."""

        async def refuse(*_):
            raise StoreError("cut off")

        store = self.engine.store
        store.write = store.append = store.renew = store.tidy = refuse
        await store.presence.stop()
        await self.engine.scheduler.stop()

    def reconnect(self):
        for name in ("write", "append", "renew", "tidy"):
            vars(self.engine.store).pop(name, None)

    async def stop(self):
        self.reconnect()
        await self.stack.aclose()


@pytest.fixture
def node(stack, store_url, tmp_path):
    async def start(*skills, version="1.0.0", auth=None, **settings):
        settings = {"store": store_url, "state_dir": tmp_path / "state", "grace": 0} | settings
        made = Node(Server(Agent("sample", skills=skills, version=version, auth=auth), **settings))
        await made.stack.enter_async_context(made.server.lifespan())
        made.dispatcher, made.engine = made.server.runtime.dispatcher, made.server.runtime.services["tasks"]
        stack.push_async_callback(made.stop)
        return made

    return start
