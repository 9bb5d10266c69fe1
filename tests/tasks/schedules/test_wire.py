"""The operations on every transport, and their routes."""

from openapi_spec_validator import OpenAPIV31SpecValidator

from agentserve import Agent, APIKeys, skill
from tests.support.waiting import until
from tests.support.wires.http import http_client

ANN, BOB = {"x-api-key": "ann"}, {"x-api-key": "bob"}
KEYS = APIKeys({"ann": "ann", "bob": "bob"})


@skill(schedulable=True)
async def remind(text: str = "") -> str:
    return text


async def test_every_transport_has_the_operations(wire_to):
    wire = await wire_to(Agent("sample", skills=[remind]), auth=KEYS, min_schedule_interval=0.1)
    asked = {"op": "schedule.create", "every": 0.1}
    assert (await wire.problem(**asked))["status"] == 401
    made = await wire.result(**asked, meta=ANN)
    named = {"schedule": made["id"]}

    async def fired():
        return (await wire.result(op="schedule.get", **named, meta=ANN))["task"]

    assert (await wire.result(op="task.get", task=await until(fired), meta=ANN))["skill"] == "remind"
    assert (await wire.problem(op="schedule.get", **named, meta=BOB))["status"] == 404
    assert (await wire.problem(op="schedule.get", **named))["status"] == 401
    assert await wire.result(op="schedule.delete", **named, meta=ANN) is None
    assert await wire.result(op="schedule.list", meta=ANN) == {"schedules": [], "next": None}


async def test_the_routes_and_their_description(serve, stack):
    server = await serve([Agent("sample", skills=[remind]), Agent("other", skills=[remind])], auth=KEYS)
    web = await stack.enter_async_context(http_client(server))
    asked = {
        "agent": "other",
        "skill": "remind",
        "params": {"text": "tea"},
        "cron": "0 7 29 2 *",
        "tz": "Asia/Tokyo",
    }
    reply = await web.post("/-/schedules", json=asked, headers=ANN)
    made = reply.json()
    assert reply.status_code == 201 and asked.items() < made.items()
    assert (made["every"], made["at"], made["next"][4:]) == (None, None, "-02-28T22:00:00.000Z")
    assert (await web.get("/-/schedules?agent=other&limit=1", headers=ANN)).json()["schedules"] == [made]
    path = f"/-/schedules/{made['id']}"
    assert (await web.get(path, headers=ANN)).json() == made
    assert [(await web.delete(path, headers=one)).status_code for one in (BOB, ANN, ANN)] == [404, 204, 404]

    document = (await web.get("/sample/openapi.json")).json()
    OpenAPIV31SpecValidator(document).validate()
    rows = [row for path, rows in document["paths"].items() if "/schedules" in path for row in rows.values()]
    assert [row["operationId"] for row in rows] == [
        f"schedules:{verb}" for verb in ("create", "list", "get", "delete")
    ]
    assert document["components"]["schemas"]["ScheduleView"]["required"] == list(made)
