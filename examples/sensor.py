"""A device that answers over MQTT. Its sensor is this machine's load average.

agentserve run examples/sensor.py --mqtt local --mqtt-port 1883
mosquitto_rr -t agents/sensor/invoke -e replies/me -m '{"skill": "read"}'
"""

import asyncio
import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, Field

from agentserve import Agent

agent = Agent("sensor", description="Reports this machine's load.")


class Reading(BaseModel):
    load: float
    time: AwareDatetime


@agent.skill(read_only=True, default=True)
async def read() -> Reading:
    """Take one reading."""
    return Reading(load=os.getloadavg()[0], time=datetime.now(UTC))


@agent.skill(read_only=True)
async def watch(
    count: Annotated[int, Field(ge=1, le=100)] = 10, seconds: Annotated[float, Field(ge=0.01, le=2)] = 1
) -> AsyncIterator[Reading]:
    """Stream readings. A broker never says that a caller has gone, so the stream has an end of its own."""
    for number in range(count):
        await asyncio.sleep(seconds if number else 0)
        yield await read()
