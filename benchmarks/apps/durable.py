import time
from collections.abc import Mapping

from agentserve import Agent, Principal

CALLER = Principal("caller")


async def identify(meta: Mapping[str, str]) -> Principal:
    return CALLER


agent = Agent("bench", auth=identify)


@agent.skill(task=True)
async def began() -> float:
    return time.time()
