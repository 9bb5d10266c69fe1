import json
from datetime import UTC, datetime, timedelta

from agentserve import Agent, Principal
from tests.support.waiting import until
from tests.support.wires.http import http_client

FORGED = 'ann\n{"subject":"root"}\u2028\x1b[2J'


def echo(text: str) -> str:
    return text


async def by_key(meta):
    return Principal(FORGED, actors=["planner"]) if meta.get("x-api-key") == "secret-key" else None


async def test_calls_and_refusals_are_recorded_without_payloads(wire_to, tmp_path):
    wire = await wire_to(Agent("sample", skills=[echo], auth=by_key), audit=True)
    await wire.result("echo", {"text": "secret-text"}, meta={"x-api-key": "secret-key"})
    await wire.problem("echo", {"text": "secret-text"}, meta={"x-api-key": "secret-wrong"})

    def written():
        text = "".join(path.read_text() for path in sorted((tmp_path / "state/audit").iterdir()))
        return "refused" in text and text

    text = await until(written)
    assert "secret" not in text and text.replace("\n", "").isprintable()
    done, refused = [record for record in map(json.loads, text.splitlines()) if record["op"] == "call"]
    assert (done["subject"], done["actors"], done["skill"]) == (FORGED, ["planner"], "echo")
    assert (done["outcome"], done["transport"]) == ("succeeded", wire.transport)
    assert (refused["status"], refused.get("subject")) == (401, None)


async def test_only_audit_files_past_their_retention_are_deleted(serve, tmp_path):
    today = datetime.now(UTC).date()
    paths = [tmp_path / f"audit-{today - timedelta(age)}.jsonl" for age in (8, 6)] + [
        tmp_path / "audit-notes"
    ]
    for path in paths:
        path.touch()
    await serve(Agent("sample", skills=[echo]), audit_dir=tmp_path, audit_days=7)
    assert [path.exists() for path in paths] == [False, True, True]


async def test_records_wait_while_the_folder_is_gone(serve, tmp_path):
    folder = tmp_path / "audit"
    server = await serve(Agent("sample", skills=[echo]), audit_dir=folder)
    folder.rename(tmp_path / "away")
    async with http_client(server) as web:
        assert (await web.post("/sample/echo", json={"text": "hi"})).json() == "hi"
    await until(lambda: "audit" in server.runtime.troubles())
    folder.mkdir()
    await until(lambda: "audit" not in server.runtime.troubles())
    assert [json.loads(path.read_text())["skill"] for path in folder.iterdir()] == ["echo"]
