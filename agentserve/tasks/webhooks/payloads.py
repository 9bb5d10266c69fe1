"""What a receiver is sent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from agentserve.core import jsontext
from agentserve.tasks.lifecycle import timestamp
from agentserve.tasks.record import Logged, Task

# The JSON body for one event, or None to pass over it. The task is as it is now, not as it was then.
Style: TypeAlias = Callable[[Task, Logged], Awaitable[bytes | None]]


async def event_payload(task: Task, event: Logged) -> bytes:
    head = {
        "type": f"task.{event.kind}",
        "timestamp": timestamp(event.at),
        "task": task.id,
        "agent": task.agent,
        "skill": task.skill,
        "seq": event.seq,
    }
    # The event's text goes in as it was logged, so that no number is read and written again.
    return b'%s,"data":%s}' % (jsontext.dumps(head)[:-1], event.data)
