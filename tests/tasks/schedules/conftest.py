import contextlib
from datetime import datetime

import pytest

from agentserve.core.values import jsontext
from agentserve.tasks.record import KIND, Task
from agentserve.testing import TestClient


class Site:
    """A TestClient's server, with what a test cannot see through its calls."""

    def __init__(self, client, stop):
        self.client, self.stop = client, stop
        self.advance, self.restart = client.advance, client.restart

    @property
    def runtime(self):
        return self.client._host.server.runtime

    def now(self):
        return self.runtime.tasks.repository.clock.now()

    async def resume_at(self, moment):
        await self.restart(downtime=datetime.fromisoformat(moment).timestamp() - self.now())

    async def run(self, verb, caller="ann", meta=None, **operands):
        options = {"meta": meta} if caller is None else {"meta": meta, "principal": caller}
        uri = operands.get("agent") or next(iter(self.runtime.catalog)).key
        return await self.client._operation(uri, options).run(f"schedule.{verb}", **operands)

    async def tasks(self):
        """Everyone's, oldest first."""
        found = [Task.decode(record.body) async for record in self.runtime.store.scan(KIND)]
        return sorted(found, key=lambda task: task.id)

    async def dues(self):
        return [datetime.fromisoformat(task.labels["schedule.due"]) for task in await self.tasks()]

    async def params(self):
        repository = self.runtime.tasks.repository
        return [jsontext.loads(await repository.entry(task.id, "params")) for task in await self.tasks()]


@pytest.fixture
def site(stack, store_url):
    """Each call starts another server on the same store."""

    async def start(agents, **options):
        own = await stack.enter_async_context(contextlib.AsyncExitStack())
        return Site(await own.enter_async_context(TestClient(agents, store=store_url, **options)), own.aclose)

    return start
