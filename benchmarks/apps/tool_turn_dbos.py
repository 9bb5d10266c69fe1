"""`tool_turn` on pydantic-ai's own DBOS engine, with each tool as a step. It keeps no conversation.

`/streamed` sends the tokens and the tools' calls and results through a durable stream, as `chat()` does.
`/whole` sends only the answer, and `/bare` streams from an agent that has no engine at all.
"""

import json
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import pydantic_ai
from dbos import DBOS
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from pydantic_ai.durable_exec.dbos import DBOSDurability

from benchmarks.apps.on_dbos import app
from benchmarks.apps.scripted import find_order, scripted, track_parcel


def chunk_of(event: pydantic_ai.AgentStreamEvent) -> Any:
    match event:
        case (
            pydantic_ai.PartStartEvent(part=pydantic_ai.TextPart(content=text))
            | pydantic_ai.PartDeltaEvent(delta=pydantic_ai.TextPartDelta(content_delta=text))
        ):
            return text
        case pydantic_ai.FunctionToolCallEvent(part=call):
            return {"type": "tool-call", "name": call.tool_name, "arguments": call.args_as_dict()}
        case pydantic_ai.FunctionToolResultEvent(part=result):
            return {"type": "tool-result", "call": result.tool_call_id, "value": result.content}
    return None


async def write(_: pydantic_ai.RunContext, events: AsyncIterable[pydantic_ai.AgentStreamEvent]) -> None:
    async for event in events:
        if chunk := chunk_of(event):
            await DBOS.write_stream_async("chunks", chunk)


steps = [DBOS.step()(tool) for tool in (find_order, track_parcel)]
streaming = scripted("streaming", steps, capabilities=[DBOSDurability(event_stream_handler=write)])
silent = scripted("silent", steps, capabilities=[DBOSDurability()])
unrecorded = scripted("unrecorded")


@DBOS.workflow()
async def streamed_turn(message: str) -> str:
    return (await streaming.run(message)).output


@DBOS.workflow()
async def whole_turn(message: str) -> str:
    return (await silent.run(message)).output


class Parameters(BaseModel):
    message: str


def line(event: str, data: Any) -> str:
    return json.dumps({"event": event, "data": data}) + "\n"


@app.post("/streamed")
async def streamed(parameters: Parameters) -> StreamingResponse:
    handle = await DBOS.start_workflow_async(streamed_turn, parameters.message)

    async def lines() -> AsyncIterator[str]:
        async for chunk in DBOS.read_stream_async(handle.workflow_id, "chunks"):
            yield line("chunk", chunk)
        yield line("result", await handle.get_result())

    return StreamingResponse(lines(), media_type="application/x-ndjson")


@app.post("/whole")
async def whole(parameters: Parameters) -> str:
    return await whole_turn(parameters.message)


@app.post("/bare")
async def bare(parameters: Parameters) -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        async with unrecorded.run_stream_events(parameters.message) as events:
            async for event in events:
                if isinstance(event, pydantic_ai.AgentRunResultEvent):
                    yield line("result", event.result.output)
                elif chunk := chunk_of(event):
                    yield line("chunk", chunk)

    return StreamingResponse(lines(), media_type="application/x-ndjson")
