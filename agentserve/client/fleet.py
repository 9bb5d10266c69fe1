"""Calls that only a fleet takes: its list of devices, a broadcast, and a command that nobody waits for."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from agentserve.client.calls import results
from agentserve.client.calls.credentials import Keyring
from agentserve.client.calls.following import Follower
from agentserve.client.calls.invocation import Invocation
from agentserve.client.calls.routes import CallTarget, Locator, Route
from agentserve.client.calls.skills import SkillCall, task_in
from agentserve.client.messages import ON_ASK_ADVICE, ClientRequest, Update
from agentserve.client.options import Options, positive_seconds
from agentserve.client.uris import AgentUri
from agentserve.core.clock import Duration
from agentserve.core.problems import Problem
from agentserve.core.system.background import TaskSet, cancel_and_wait

if TYPE_CHECKING:
    from agentserve.client.connectors.fleet import FleetConnection
    from agentserve.client.connectors.mqtt import MqttConnector

BROADCAST_SECONDS = 30.0
KEPT_SECONDS = 3600.0


@dataclass(frozen=True, slots=True)
class DeviceReply:
    """One device's part in a broadcast: its `result`, or else its `problem`."""

    device: str
    """The device's name."""
    result: Any = None
    """What the skill gave; None if there is a problem."""
    problem: Problem | None = None
    """Why there is no result, silence included."""
    task: str | None = None
    """The task's id, if the skill ran as one."""


def check_labels(labels: Mapping[str, str] | None) -> None:
    pairs = labels.items() if isinstance(labels, Mapping) else [(labels, None)] if labels else []
    if not all(isinstance(key, str) and isinstance(value, str) for key, value in pairs):
        raise TypeError(f"labels maps strings to strings, unlike {labels!r}.")


class _OfFleet(Invocation):
    by_broker = True

    async def connect(self, stack: contextlib.AsyncExitStack, route: Route) -> FleetConnection:
        return await self.within(stack.enter_async_context(cast("MqttConnector", route.connector()).fleet()))


class DeviceListing(_OfFleet):
    async def run(self, labels: Mapping[str, str] | None) -> list[dict[str, Any]]:
        async with contextlib.AsyncExitStack() as stack:
            fleet = await self.connect(stack, (await self.locate()).routes[0])
            return await self.within(fleet.devices(labels))


class _Located:
    """A locator for a broadcast's tasks, so that a thousand of them do not each ask for a token."""

    def __init__(self, locator: Locator, target: CallTarget) -> None:
        self.parent, self.http, self.resolve = locator.parent, locator.http, locator.resolve
        self._target = target

    async def locate(self, uri: str | AgentUri, options: Options, keyring: Keyring) -> CallTarget:
        return self._target

    def forget(self, uri: str | AgentUri) -> None:
        """One device's absence says nothing of the broker."""


class Broadcast(_OfFleet, SkillCall):
    async def replies(
        self, labels: Mapping[str, str] | None, returns: Any
    ) -> AsyncGenerator[DeviceReply, None]:
        """Devices are heard whether or not the caller is reading, so a slow reader makes none of them late."""
        if self.inputs is not None:
            raise TypeError(
                "A broadcast takes no input stream. Give the items as a list among the parameters."
            )
        ready: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()  # at most one for each device
        finishing, unread = TaskSet(), 1

        def deliver(device: str, updates: list[Update]) -> None:
            nonlocal unread
            unread += 1
            finishing.spawn(self._reply(device, updates, returns)).add_done_callback(ready.put_nowait)

        async def call() -> None:
            async with contextlib.AsyncExitStack() as stack:
                target = await self.locate()
                self._locator = _Located(self._locator, target)
                fleet = await self.connect(stack, route := target.routes[0])
                await self.within(fleet.devices(labels))
                request, _ = self._plan(target, route)
                self._complete(request, target, route)
                await fleet.broadcast(request, labels, self.deadline, deliver)

        calling = asyncio.create_task(call())
        calling.add_done_callback(ready.put_nowait)
        try:
            while unread:
                unread -= 1
                if (reply := (await ready.get()).result()) is not None:
                    yield reply
        finally:
            await cancel_and_wait([calling])
            await cancel_and_wait(list(finishing))

    async def _reply(self, device: str, updates: list[Update], returns: Any) -> DeviceReply:
        async def received() -> AsyncGenerator[Update, None]:
            for update in updates:
                yield update

        last, task = updates[-1], None
        try:
            if last.kind == "error":
                raise last.data
            if last.kind != "accepted":
                return DeviceReply(device, await results.gather(self, received(), returns))
            task = task_in(last)["id"]
            follower = Follower(
                self._locator, self.uri, self.options | {"device": device}, self.limit, task, True
            )
            follower.deadline, follower.streams, follower.emits = self.deadline, self.streams, self.emits
            return DeviceReply(device, await results.gather(follower, follower.outputs(), returns), task=task)
        except Problem as problem:
            problem.extensions.pop("started", None)
            problem.extensions["device"] = device
            if task and problem.code == "input-required":  # a broadcast takes no on_ask
                problem.detail = problem.detail.replace(ON_ASK_ADVICE, f"Answer it in the task {task}.")
                problem.args = (problem.status, problem.detail)
            return DeviceReply(device, problem=problem, task=task)


class Command(SkillCall):
    """A call that ends when the broker has taken it."""

    async def leave(self, ttl: Duration) -> None:
        seconds = positive_seconds(ttl, "ttl")
        if not self.options.get("device"):
            raise TypeError("send() needs a device, since a broker keeps only the calls that name one.")
        if self.inputs is not None:
            raise TypeError("send() takes no input stream. Give the items as a list among the parameters.")

        def plan(target: CallTarget, route: Route) -> tuple[ClientRequest, bool]:
            request, repeatable = self._plan(target, route)
            request.kept_for = seconds
            return request, repeatable

        async for _ in self.updates(plan):
            pass
