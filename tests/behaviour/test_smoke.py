from agentserve import Agent


async def test_add(wire_to):
    async def add(a: int, b: int) -> int:
        return a + b

    wire = await wire_to(Agent("sample", skills=[add]))
    assert await wire.result("add", {"a": 1, "b": "2"}) == 3
    assert (await wire.result(op="describe"))["name"] == "sample"
