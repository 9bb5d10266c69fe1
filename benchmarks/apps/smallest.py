from agentserve import skill


@skill
async def add(a: int, b: int) -> int:
    return a + b
