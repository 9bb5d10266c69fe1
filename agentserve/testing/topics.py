"""Stands in for the MQTT broker of a TestClient."""

from __future__ import annotations

import asyncio
import contextvars
from dataclasses import dataclass
from typing import Any

from agentserve.core.calls import Call, Event
from agentserve.core.dispatch.triggers import Trigger, triggers_of
from agentserve.core.outbound.publishing import TopicMessage
from agentserve.core.problems import Problem
from agentserve.core.system.background import TaskSet
from agentserve.core.values import jsontext
from agentserve.server.runtime import Runtime


@dataclass(frozen=True, slots=True)
class Published:
    """A message that a skill has published."""

    topic: str
    """Where it was sent."""
    payload: bytes
    """The bytes that a broker would get."""
    qos: int = 1
    """MQTT's quality of service."""
    retain: bool = False
    """Whether a broker would keep it for later subscribers."""

    @property
    def value(self) -> Any:
        """The payload as JSON data, or else as text."""
        try:
            return jsontext.loads(self.payload)
        except Problem:
            return self.payload.decode(errors="replace")


class TestBroker:
    """Fills the `MessagePublisher` port. As on a real broker, what is published reaches the `on=` skills."""

    __test__ = False

    def __init__(self) -> None:
        self.published: list[Published] = []
        self.reply_prefix = ""
        self.calls = TaskSet()
        self._triggers: list[Trigger] = []

    def attach(self, runtime: Runtime) -> None:
        """Call it where the lifespans' context variables are set."""
        self.reply_prefix = runtime.reply_prefix
        self._triggers = triggers_of(runtime.dispatcher)
        self._variables = contextvars.copy_context()
        runtime.dispatcher.resources.publisher = self

    async def publish(self, call: Call, message: TopicMessage, key: str | None) -> None:
        self.published.append(Published(*message[:4]))
        self.deliver(message)
        await asyncio.sleep(0)

    def deliver(self, message: TopicMessage) -> list[asyncio.Task[Event]]:
        async def run(trigger: Trigger) -> Event:
            trigger.report(message.topic, outcome := await trigger.run(message))
            return outcome

        hearing = [one for one in self._triggers if one.pattern.match(message.topic) is not None]
        return [self.calls.spawn(run(one), self._variables.copy()) for one in hearing]
