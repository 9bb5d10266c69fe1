"""`three_steps` as a queued DBOS workflow."""

from dbos import DBOS
from pydantic import BaseModel

from benchmarks.apps.on_dbos import QUEUE, app


@DBOS.step()
async def increment(number: int) -> int:
    return number + 1


@DBOS.workflow()
async def count(number: int) -> int:
    for _ in range(3):
        number = await increment(number)
    return number


class Parameters(BaseModel):
    number: int


@app.post("/bench/count", status_code=202)
async def submit(parameters: Parameters) -> dict[str, str]:
    return {"id": (await DBOS.enqueue_workflow_async(QUEUE, count, parameters.number)).workflow_id}


@app.get("/tasks/{id}")
async def result(id: str) -> dict[str, int]:
    return {"result": await (await DBOS.retrieve_workflow_async(id)).get_result()}
