"""Task stores, rate counters and catalogues that a release wrote go on working."""

import contextlib
import json
import sqlite3

import pytest
from standardwebhooks import Webhook

from agentserve import JWT, APIKeys, Principal, SetupError
from agentserve.storage.contract import FORMAT
from agentserve.storage.redis import migrations
from agentserve.storage.sqlite import counters, schema
from agentserve.tasks import record as task_record
from agentserve.testing import TestClient
from tests.stored.half_done import half_done_agent
from tests.stored.sample import sample_agent
from tests.stored.samples import FACTS, FOLDER, redis_contents, run_redis, run_sql, text_of
from tests.support import a2a_calls
from tests.support.fixtures.registry import ADMIN, ANN, BOB, CLERK, bearer, record
from tests.support.waiting import until

FIRST = {"idempotency-key": "first"}
OPERATOR = {"x-api-key": "olga"}
FILES = {"tasks": schema, "rate-limits": counters}


@pytest.fixture(params=["sqlite", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def restore(kind, request, site, tmp_path):
    """Puts a dump in place, and gives the settings that lead to it."""

    def load(name):
        if kind == "redis":
            url = request.getfixturevalue("redis_store_url")
            run_redis(request.getfixturevalue("shared_redis"), text_of(f"{name}.redis.jsonl", site))
            return {"store": url, "state_dir": tmp_path}
        for file in [name, "rate-limits"] if name == "tasks" else [name]:
            run_sql(tmp_path / f"{'tasks' if file == 'half-done' else file}.db", text_of(f"{file}.sql", site))
        return {"state_dir": tmp_path}

    return load


@pytest.fixture
def desk(web):
    async def start(keys=FOLDER / "api-keys.json", **settings):
        ran = []
        tokens = JWT(
            issuer="https://auth.example.com", audience="desk", jwks=FACTS["issuer_key"], single_use=True
        )
        agent = sample_agent(ran, auth=[APIKeys(keys), tokens])
        agent.release.set()
        http = await web(agent, no_tls=True, no_grpc=True, no_unix=True, **settings)
        http.headers.update(ANN)
        http.ran = ran
        return http

    return start


async def tasks_of(http):
    return {task["labels"]["session.id"]: task for task in (await http.get("/tasks")).json()["tasks"]}


async def test_a_task_store_opens_whole(kind, restore, desk, site):
    site.put("/hook", status=204)
    http = await desk(**restore("tasks"), a2a=True, webhook_origins=site.url, allow_networks="127.0.0.1/32")
    tasks = await tasks_of(http)
    assert (await http.get("/tasks", headers=BOB)).json()["tasks"] == []

    log = (await http.get(f"/tasks/{tasks['done']['id']}/events?after=2")).text.splitlines()
    assert [(event["seq"], event["event"], event["data"]) for event in map(json.loads, log)] == [
        (3, "progress", {"done": 1, "total": 2, "message": "begun"}),
        (4, "chunk", 2**70),
        (5, "chunk", 2**70 + 1),
        (6, "result", None),
    ]
    assert tasks["parked"]["question"]["text"] == "For whom?"
    await http.post(f"/tasks/{tasks['parked']['id']}/answer", json={"question": "q2", "data": "Bo"})

    async def outcomes():
        found = {
            name: (task["status"], task["result"] or (task["error"] or {}).get("code"))
            for name, task in (await tasks_of(http)).items()
        }
        return all(status in task_record.FINISHED for status, _ in found.values()) and found

    assert await until(outcomes) == {
        "done": ("succeeded", None),
        "failed": ("failed", "refused"),
        "cancelled": ("cancelled", "cancelled"),
        "parked": ("succeeded", [True, "dry", "Bo", "ann"]),
        "running": ("succeeded", "released"),
        "queued": ("succeeded", "released"),
        "fragile": ("failed", "interrupted"),
    }

    again = await http.post("/desk/count", json={"to": 2}, headers=FIRST)
    assert again.json()["id"] == tasks["done"]["id"]
    spelt = await http.post("/desk/spell", json={"word": "ab"}, headers=FIRST)
    assert [json.loads(line)["data"] for line in spelt.text.splitlines()] == ["a", "b", None]
    assert (await http.post("/desk/order", json={"item": "tea"}, headers=FIRST)).json() == "one tea"
    assert (await http.post("/desk/order", json={"item": "jam"})).status_code == 429
    resent = await a2a_calls.send(http, a2a_calls.message("refuse", contextId="failed", messageId="m1"))
    assert resent["id"] == tasks["failed"]["id"]
    told = await a2a_calls.rpc(http, "GetTask", id=resent["id"])
    assert a2a_calls.texts(told["history"][0]) == ["please"]
    assert http.ran == []

    for token, status in (("spent_token", 401), ("fresh_token", 200)):
        reply = await http.post("/desk/spell", json={"word": "a"}, headers=bearer(FACTS[token]))
        assert reply.status_code == status
    assert (await http.get("/desk/.well-known/agentcard")).json()["agent_id"] == FACTS[kind]["agent_id"]

    [post] = await until(lambda: site.seen)
    assert (post.body["type"], post.headers["x-receiver"]) == ("task.result", "sealed")
    Webhook(FACTS[kind]["webhook_secret"]).verify(json.dumps(post.body, separators=(",", ":")), post.headers)


async def test_an_operator_finds_reads_and_retries_the_tasks_of_a_release(restore, desk):
    keys = {
        ANN["authorization"].removeprefix("Bearer "): Principal("ann", ["read"], issuer="api-key"),
        "olga": Principal("olga", ["agentserve:operate"]),
        "rival": Principal("rival", ["agentserve:operate"], tenant="acme"),
    }
    http = await desk(keys, **restore("tasks"))
    ids = {name: task["id"] for name, task in (await tasks_of(http)).items()}

    async def get(path, caller=OPERATOR):
        return (await http.get(path, headers=caller)).raise_for_status().json()

    async def everyones():
        tasks = (await get("/tasks?owner=*"))["tasks"]
        return len(tasks) == 7 and {task["id"]: task["owner"] for task in tasks}

    assert await until(everyones) == dict.fromkeys(ids.values(), "ann")
    assert (await get("/tasks?owner=*", {"x-api-key": "rival"}))["tasks"] == []
    [question] = (await get("/-/questions", ANN))["questions"]
    assert (question["task"], question["id"], question["text"]) == (ids["parked"], "q2", "For whom?")
    assert (await get("/-/questions"))["questions"] == []
    [step] = (await get(f"/tasks/{ids['parked']}/steps"))["steps"]
    # Format 1 kept neither a step's name nor its times.
    assert (step["name"], step["started"], step["status"], step["attempts"]) == ("", None, "succeeded", 1)
    assert step["result"]["model"]["title"] == "Café \U0001fae8"

    # The one task that had failed is not resumable, so the parked one is ended and retried instead.
    refused = await http.post(f"/tasks/{ids['failed']}/retry", headers=OPERATOR)
    assert refused.status_code == 409 and "resume=True" in refused.json()["detail"]
    (await http.post(f"/tasks/{ids['parked']}/cancel", headers=OPERATOR)).raise_for_status()
    retry = (await http.post(f"/tasks/{ids['parked']}/retry", headers=OPERATOR)).raise_for_status().json()
    path, waiting = f"/tasks/{retry['id']}", {**ANN, "prefer": "wait=60"}
    question = (await get(path, waiting))["question"]
    assert question["text"] == "For whom?"
    await http.post(f"{path}/answer", json={"question": question["id"], "data": "Bo"})
    assert (await get(path, waiting))["result"] == [True, "dry", "Bo", "ann"]
    assert "draft" not in http.ran


@pytest.mark.parametrize("restarts", [False, True])
async def test_half_done_tasks_resume_and_repeat_no_finished_step(kind, restore, restarts):
    facts, ran = json.loads((FOLDER / "half-done.json").read_text())[kind], []
    agent = half_done_agent(ran)
    async with TestClient(agent, **restore("half-done")) as client:
        parked, blocking, half_run = (client.task(*each) for each in facts["tasks"].items())
        await until(lambda: ran)
        if restarts:  # so that one attempt reads records of both formats
            await client.restart()
            await until(lambda: len(ran) == 2)
        agent.open.set()
        assert await half_run.result() == ["sent", [4, 5], [1, 2], [3, 30, 300]]
        assert ran == [("add 30", facts["cut_off_step_key"])] * (1 + restarts)
        ran.clear()
        assert await blocking.result(answers=[2]) == [40, 2]
        last_seen = (await parked.get())["seq"]
        assert await parked.result(answers=["window"]) == ["held 12A", "aisle", "window", "bought"]
        news = [data async for kind, data, _ in parked.watch(last_seen) if kind in ("chunk", "restarted")]
        assert (news, [what for what, _ in ran]) == (["window", "bought"], ["buy"])


async def test_a_catalogue_opens_whole(kind, restore, registry, site, caplog):
    skills = [{"id": "plan", "name": "Plan", "description": "Make an itinerary."}]
    site.put("/planner/agent.json", {"name": "planner", "version": "2.0.0", "skills": skills})
    http = await registry(keys=True, **restore("catalogue"))
    assert "to format 2" in caplog.text
    planner = f"planner@{site.host}"
    for caller, ids in (({}, [planner, "translator"]), (CLERK, ["ledger", planner, "translator"])):
        assert [entry["id"] for entry in (await http.get("/agents", headers=caller)).json()["agents"]] == ids
    found = (await http.post("/agents/search", json={"query": "French"})).json()["results"]
    assert [result["id"] for result in found] == ["translator"]
    assert (await http.get("/agents/translator")).json()["extra"] == {"big": 2**70}

    async def crawled():
        return (await http.get(f"/agents/{planner}")).json()["version"] == "2.0.0"

    await until(crawled)
    site.put("/invoke", {"text": "bonjour"})
    assert (await http.post("/agents/translator/invoke", json={}, headers=ANN)).json() == {"text": "bonjour"}
    # Its agent has moved since, which only a ticket that still opens can show.
    assert (await http.get(f"/tasks/{FACTS[kind]['ticket']}", headers=ANN)).status_code == 410
    for caller, status in ((BOB, 403), (ANN, 204)):
        assert (await http.delete("/agents/translator", headers=caller)).status_code == status


def test_each_store_has_a_migration_to_its_format():
    assert (len(schema.MIGRATIONS), list(migrations.MIGRATIONS)) == (FORMAT, list(range(1, FORMAT)))


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize(("ending", "migrated"), [("", True), ("; SELECT * FROM missing", False)])
async def test_a_migration_is_made_whole_or_not_at_all(
    restore, desk, tmp_path, monkeypatch, ending, migrated
):
    settings, before = restore("tasks"), schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", [*before, f"CREATE TABLE later (x){ending}"])
    with contextlib.nullcontext() if migrated else pytest.raises(SetupError, match="missing"):
        assert len(await tasks_of(await desk(**settings))) == 7
    with contextlib.closing(sqlite3.connect(tmp_path / "tasks.db")) as db:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        assert bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'later'").fetchone()) == migrated
    assert (version > len(before)) == migrated


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("name", [*FILES, "catalogue"])
async def test_a_newer_file_is_refused_untouched(restore, desk, registry, tmp_path, name):
    settings, path = restore("catalogue" if name == "catalogue" else "tasks"), tmp_path / f"{name}.db"
    run_sql(path, "PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(SetupError, match=rf"{name}\.db has format 99.*left untouched"):
        await (registry if name == "catalogue" else desk)(**settings)
    assert path.read_bytes() == before


@pytest.mark.parametrize("kind", ["redis"])
@pytest.mark.parametrize("name", ["tasks", "catalogue"])
async def test_a_newer_redis_is_refused_untouched(restore, desk, registry, shared_redis, name):
    settings = restore(name)
    run_redis(shared_redis, json.dumps(["SET", "agentserve:format", "99"]))
    before = redis_contents(shared_redis)
    with pytest.raises(SetupError, match=r"has format 99.*left untouched"):
        await (registry if name == "catalogue" else desk)(**settings)
    assert redis_contents(shared_redis) == before


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize(("name", "skill"), [("tasks", "fragile"), ("rate-limits", "order")])
async def test_a_running_server_stops_writing_to_a_migrated_file(restore, desk, tmp_path, name, skill):
    http = await desk(**restore("tasks"))
    run_sql(tmp_path / f"{name}.db", "PRAGMA user_version = 99")
    params = {"item": "jam"} if skill == "order" else {}
    assert (await http.post(f"/desk/{skill}", json=params)).status_code == 503
    run_sql(tmp_path / f"{name}.db", f"PRAGMA user_version = {len(FILES[name].MIGRATIONS)}")
    assert (await http.post(f"/desk/{skill}", json=params)).is_success


@pytest.mark.parametrize("kind", ["sqlite"])
async def test_a_task_with_a_later_field_is_unavailable_and_not_an_internal_error(restore, desk, tmp_path):
    http = await desk(**restore("tasks"))
    task_id = (await tasks_of(http))["done"]["id"]
    later = """CAST('{"later":1,' || substr(body, 2) AS BLOB)"""
    run_sql(tmp_path / "tasks.db", f"UPDATE records SET body = {later} WHERE id = '{task_id}'")
    assert (await http.get(f"/tasks/{task_id}")).status_code == 503


async def test_a_running_registry_stops_writing_to_a_migrated_catalogue(
    kind, restore, registry, request, tmp_path
):
    http = await registry(**restore("catalogue"))
    if kind == "redis":
        command = ["SET", "agentserve:format", "99"]
        run_redis(request.getfixturevalue("shared_redis"), json.dumps(command))
    else:
        run_sql(tmp_path / "tasks.db", "PRAGMA user_version = 99")
    assert (await http.post("/agents", json=record("new"), headers=ADMIN)).status_code == 503
    assert (await http.get("/agents/translator")).status_code == 200
