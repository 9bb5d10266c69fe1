"""`agentserve registry`, `run --register` and `search` as real processes."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import httpx2
import pytest

from agentserve.registry.ranking import DEFAULT_MODEL
from agentserve.security.development_ca import development_tls
from tests.support.fixtures.registry import ADMIN, record
from tests.support.processes import COMMAND, FREE_PORTS, ROOT, ServerProcess
from tests.support.waiting import until
from tests.support.wires.http import http_client

AGENTS = '''
from agentserve import Agent, APIKeys

def summarise(text: str) -> dict[str, str]:
    """Summarize a document in a few words."""
    return {"summary": text.partition(".")[0]}

def translate(text: str) -> str:
    """Translate an English document."""
    return text

english = Agent("digest", skills=[summarise], capabilities=["summarization"], languages=["en"],
                auth=APIKeys({"gateway-key": "gateway"}))
others = [Agent("resume", skills=[summarise], capabilities=["summarization"], languages=["fr"]),
          Agent("translator", skills=[translate], capabilities=["translation"], languages=["en"])]
'''
LOADED = """
import sys
from agentserve import Agent

def loaded() -> list[str]:
    heavy = ("agentserve.registry", "snowballstemmer", "numpy", "onnxruntime")
    return [name for name in heavy if name in sys.modules]

probe = Agent("probe", skills=[loaded])
"""


@pytest.fixture
def start_registry(tmp_path):
    started = []

    def start(*flags):
        common = ["--admin-key", "admin-key", "--embedding-model", "off", "--state-dir", "registry"]
        started.append(ServerProcess(["registry", *FREE_PORTS, *common, *flags], tmp_path))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def search(*arguments):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [*COMMAND, "search", *arguments], env=env, capture_output=True, text=True, check=False
    )


async def test_the_drafts_flow_across_two_servers_and_a_registry(start_registry, run, tmp_path):
    (tmp_path / "app.py").write_text(AGENTS)
    (tmp_path / "tls").mkdir()
    tls = development_tls(tmp_path / "tls", [])
    trust = ["--tls-cert", tls.cert, "--tls-key", tls.key, "--ca", tls.development_ca]
    first = run("app:english", "--state-dir", "one", *trust).ready()
    (tmp_path / "logins.json").write_text(json.dumps({first.addresses.http: {"token": "gateway-key"}}))
    reach = ["--allow-networks", "127.0.0.0/8", "--gateway-credentials", "logins.json"]
    registry = start_registry(*trust, *reach).ready()
    url, registry.ca = registry.addresses.http, str(tls.development_ca)
    announce = ["--register", url, "--register-token", "admin-key", "--register-ttl", "3"]
    second = run("app:others", "--state-dir", "two", *trust, *announce)
    assert "Search is lexical only" in registry.stderr

    async with http_client(registry) as http:

        async def counts(expected):
            return (await http.get("/agents")).json()["count"] == expected

        await http.post("/agents", json={"url": first.addresses.http}, headers=ADMIN)
        second.ready()
        await until(lambda: counts(3))
        # Search, select, invoke, and handle the answer.
        filters = {"capabilities": ["summarization"], "supported_language": "en"}
        request = {"query": "summarize an English document", "filters": filters, "top": 3}
        (found,) = (await http.post("/agents/search", json=request)).json()["results"]
        assert (found["name"], 0 < found["score"] <= 1) == ("digest", True)
        metadata = (await http.get(f"/agents/{found['id']}")).json()
        assert (metadata["input_schema"]["required"], metadata["authentication"]) == (["text"], "API Key")
        body, invoke = {"text": "Short. Then long."}, f"/agents/{found['id']}/invoke"
        assert (await http.post(invoke, json=body, headers=ADMIN)).json() == {"summary": "Short"}
        direct = await http.post(metadata["endpoint"], json=body, headers={"x-api-key": "gateway-key"})
        assert direct.json() == {"summary": "Short"}
        assert (await http.post(invoke, json={}, headers=ADMIN)).json()["error"]["code"] == "invalid-input"
        (other,) = (await http.post("/agents/search", json={"query": "translate"})).json()["results"]
        assert (await http.post(f"/agents/{other['id']}/invoke", json=body)).json() == body["text"]

        second.kill()
        await until(lambda: counts(1), "the dead server's entries to drop out")


@pytest.mark.slow
async def test_the_catalogue_survives_kill_9_and_workers_share_it(start_registry):
    registry = start_registry("--workers", "2").ready()
    async with http_client(registry, headers={"connection": "close"}) as http:
        for number in range(10):
            assert (await http.post("/agents", json=record(f"a{number}"), headers=ADMIN)).status_code == 201
            assert (await http.get("/agents")).json()["count"] == number + 1
        assert (await http.delete("/agents/a0", headers=ADMIN)).status_code == 204
        os.killpg(registry.process.pid, signal.SIGKILL)
    async with http_client(start_registry().ready()) as http:
        answer = (await http.post("/agents/search", json={"query": "French"})).json()
    assert {result["id"] for result in answer["results"]} == {f"a{number}" for number in range(1, 10)}


@pytest.mark.slow
async def test_a_real_models_vectors_are_reused_after_kill_9(start_registry, tmp_path):
    async def best(http):
        answer = (await http.post("/agents/search", json={"query": "will I need an umbrella"})).json()
        return answer["method"], [result["id"] for result in answer["results"][:1]]

    registry = start_registry("--embedding-model", DEFAULT_MODEL).ready()
    async with http_client(registry) as http:
        records = [record(), record("sky", description="Forecasts rain for any city.")]
        await http.post("/agents", json=records, headers=ADMIN)
        assert await best(http) == ("hybrid", ["sky"])
    registry.kill()

    # With each other's vectors, the two trade places unless they are embedded again.
    with closing(sqlite3.connect(tmp_path / "registry/tasks.db")) as db, db:
        (one, first), (other, second) = db.execute("SELECT id, body FROM records WHERE id LIKE 'entry:%'")
        cut, other_cut = (body.index(b"\n") + 17 for body in (first, second))  # after the vectors' stamp
        swapped = [(first[:cut] + second[other_cut:], one), (second[:other_cut] + first[cut:], other)]
        db.executemany("UPDATE records SET body = ? WHERE id = ?", swapped)
    async with http_client(start_registry("--embedding-model", DEFAULT_MODEL).ready()) as http:
        assert await best(http) == ("hybrid", ["translator"])

    without = start_registry("--embedding-model", "./nowhere").ready()
    assert "Search is lexical only. The model folder nowhere has no" in without.stderr
    async with http_client(without) as http:
        assert await best(http) == ("lexical", [])


@pytest.mark.slow
def test_a_server_loads_no_registry_code_until_it_is_asked(run, tmp_path):
    (tmp_path / "app.py").write_text(LOADED)
    server = run("app", "--no-tls").ready()
    with httpx2.Client(base_url=server.addresses.http, trust_env=False) as http:
        assert http.post("/probe/loaded").json() == []
        assert http.post("/agents/search", json={"query": "loaded"}).json()["count"] == 1
        assert http.post("/probe/loaded").json() == ["agentserve.registry", "snowballstemmer"]


@pytest.mark.slow
def test_the_search_command(start_registry):
    url = start_registry("--no-tls").ready().addresses.http
    loud = record("loud", description="French [bold]\x1b[2J\nwords", certification={"a": 1}, endpoint="/x")
    entries = [record(operations=[{"name": "toFrench"}], tags=["good"]), loud]
    httpx2.post(f"{url}/agents", json=entries, headers=ADMIN, trust_env=False)

    header, *rows = search("French", "--registry", url.removeprefix("http://")).stdout.splitlines()
    assert header.split() == ["SCORE", "AGENT", "SKILL", "DESCRIPTION"]
    by_id = {row.split()[1]: row for row in rows}
    assert by_id["translator"].split()[2] == "toFrench"
    assert r"French [bold]\x1b[2J words (not callable through the gateway) (claims" in by_id["loud"]
    filtered = search("--registry", url, "--filter", "tag=good", "--json")
    assert [result["id"] for result in json.loads(filtered.stdout)["results"]] == ["translator"]
    assert search("a", "--registry", url, "--filter", "tag").returncode == 2
