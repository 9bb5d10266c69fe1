"""The /agents routes of an ordinary server."""

import json
import subprocess
import sys
from collections.abc import AsyncIterator

import pytest
from websockets.asyncio.client import connect

from agentserve import Agent, APIKeys, Principal, Problem
from tests.support.fixtures.registry import bearer
from tests.support.waiting import until

KEYS = APIKeys({"staff": Principal("s", ["staff"]), "guest": "g", "acme": Principal("a", tenant="acme")})


def translate(text: str, target: str = "fr") -> dict[str, str]:
    """Translate text into another language."""
    if text == "rude":
        raise Problem(409, "That is not translated.", code="refused")
    if text == "crash":
        raise RuntimeError("a secret")
    return {"translated": f"{target}:{text}"}


def detect(text: str) -> str:
    """Guess which alphabet a passage is written in."""
    return "latin"


async def spell(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter


def calculate(operation: str, a: int, b: int) -> int:
    """Do arithmetic."""
    return a + b if operation == "add" else a * b


def agents():
    translator = Agent(
        "translator",
        description="Works with human languages.",
        version="1.2.0",
        skills=[detect, spell],
        capabilities=["translation", "language"],
        languages=["en-GB", "fr"],
        tags=["NLP"],
        provider="Example",
        license="MIT",
        certification={"verified": True},
    )
    translator.skill(translate, default=True)
    translator.skill(detect, id="later", task=True, description="Deferred.")
    return [
        translator,
        Agent("maths", skills=[calculate]),
        Agent(
            "payroll",
            description="Translate salaries.",
            skills=[detect],
            private=True,
            auth=KEYS,
            scopes=["staff"],
        ),
        Agent("books", description="Translate ledgers.", skills=[detect], tenant="acme", auth=KEYS),
        Agent("old", description="Translate no more.", skills=[detect], sunset="2020-01-01"),
    ]


@pytest.fixture
async def http(web):
    return await web(agents, no_tls=True, no_grpc=True)


def ids(response, member="agents"):
    return [entry["id"] for entry in response.json()[member]]


async def test_a_record_has_the_fields_that_the_agent_declares(http):
    response = await http.get("/agents/translator")
    record, base = response.json(), http.server.addresses.http
    assert record["endpoint"] == f"{base}/agents/translator/invoke"
    assert (record["capabilities"], record["supported_languages"]) == (
        ["translation", "language"],
        ["en-GB", "fr"],
    )
    assert (record["version"], record["provider"], record["license"]) == ("1.2.0", "Example", "MIT")
    assert (record["authentication"], record["tags"]) == ("none", ["NLP"])
    assert record["registry"]["unverified_claims"] == ["certification"]
    operation = next(one for one in record["operations"] if one["name"] == "translate")
    assert operation["input_schema"]["required"] == ["text"]
    assert (await http.post(operation["endpoint"], json={"text": "a"})).json() == {"translated": "fr:a"}
    again = await http.get("/agents/translator", headers={"if-none-match": response.headers["etag"]})
    assert again.status_code == 304


async def test_the_list_is_filtered_and_paged(http):
    first = await http.get("/agents?top=1")
    assert (ids(first), first.json()["count"]) == (["maths"], 2)
    second = await http.get(first.json()["next"])
    assert ids(second) == ["translator"]
    assert "next" not in second.json()
    assert ids(await http.get("/agents/public?capability=translation&language=EN")) == ["translator"]
    assert ids(await http.get("/agents?capability=translation&capability=vision")) == []
    assert "operations" not in (await http.get("/agents?include_metadata=false")).json()["agents"][0]
    assert (await http.get("/agents?top=-1")).json()["errors"][0]["pointer"] == "/top"


async def test_search_scores_agents_and_their_skills(http):
    answer = (await http.post("/agents/search", json={"query": "which alphabet is this?"})).json()
    (found,) = answer["results"]
    assert (found["id"], found["operation"], answer["method"]) == ("translator", "detect", "lexical")
    assert 0 < found["skills"][0]["score"] == found["score"] <= 1


@pytest.mark.parametrize(
    ("key", "more"), [(None, []), ("guest", []), ("wrong", []), ("staff", ["payroll"]), ("acme", ["books"])]
)
async def test_private_agents_are_in_no_list_count_or_search(http, key, more):
    headers = bearer(key) if key else {}
    listed = await http.get("/agents", headers=headers)
    assert sorted(name.rpartition("/")[2] for name in ids(listed)) == sorted(["maths", "translator", *more])
    assert listed.json()["count"] == 2 + len(more)
    found = await http.post("/agents/search", json={"query": "translate"}, headers=headers)
    assert found.json()["count"] == len(ids(found, "results")) == 1 + len(more)
    for name in ("payroll", "acme/books", "old"):
        response = await http.get(f"/agents/{name}", headers=headers)
        assert response.status_code == (200 if name.rpartition("/")[2] in more else 404)


async def test_invoke_runs_the_default_or_the_named_operation(http):
    invoke = "/agents/translator/invoke"
    assert (await http.post(invoke, json={"text": "hi"})).json() == {"translated": "fr:hi"}
    assert (await http.post(invoke, json={"operation": "detect", "text": "hi"})).json() == "latin"
    assert (await http.post(invoke + "?operation=detect", json={"text": "hi"})).json() == "latin"
    # A declared parameter wins over our key.
    assert (await http.post("/agents/maths/invoke", json={"operation": "add", "a": 2, "b": 3})).json() == 5
    tenants = await http.post("/agents/acme/books/invoke", json={"text": "a"}, headers=bearer("acme"))
    assert tenants.json() == "latin"


async def test_invoke_streams_and_starts_tasks(http):
    streamed = await http.post("/agents/translator/invoke", json={"operation": "spell", "text": "ab"})
    assert [json.loads(line).get("data") for line in streamed.text.splitlines()] == ["a", "b", None]
    accepted = await http.post("/agents/translator/invoke", json={"operation": "later", "text": "a"})
    assert accepted.status_code == 202

    async def result():
        return (await http.get(accepted.headers["location"])).json().get("result")

    assert await until(result) == "latin"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("POST", "translator/invoke", "{}", 400, "invalid-input"),
        ("POST", "translator/invoke", "{", 400, "malformed"),
        ("POST", "translator/invoke", "[]", 400, "malformed"),
        ("POST", "translator/invoke", json.dumps([{}] * 101), 413, "too-large"),
        ("POST", "translator/invoke", '{"operation": 5}', 400, "invalid-input"),
        ("POST", "translator/invoke", '{"operation": "nope"}', 404, "skill-not-found"),
        ("POST", "translator/invoke", '{"text": "crash"}', 500, "internal"),
        ("POST", "nobody/invoke", "{}", 404, "agent-not-found"),
        ("POST", "payroll/invoke", '{"operation": "detec"}', 401, "unauthenticated"),
        ("GET", "translator/invoke", "", 405, "method-not-allowed"),
        ("GET", "search", "", 405, "method-not-allowed"),
        ("POST", "", "{}", 405, "method-not-allowed"),
        ("DELETE", "translator", "", 405, "method-not-allowed"),
        ("POST", "search", '{"querry": "a"}', 400, "invalid-input"),
        ("POST", "search", '"a"', 400, "malformed"),
        ("POST", "search", "[" * 200 + "]" * 200, 400, "malformed"),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_an_error_is_a_problem_with_an_error_object(http, method, path, body, status, code):
    response = await http.request(method, f"/agents/{path}", content=body)
    problem = response.json()
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert problem["error"] == {"code": code, "message": problem["detail"]}
    assert "secret" not in response.text


async def test_a_body_must_be_json(http):
    for path in ("search", "translator/invoke"):
        response = await http.post(f"/agents/{path}", content="hi", headers={"content-type": "text/plain"})
        assert response.json()["error"]["code"] == "unsupported-media-type"


async def test_a_batch_gives_its_outputs_in_order(http):
    items = [{"text": "a"}, {"operation": "spell", "text": "bc"}, {"operation": "spell", "text": ""}]
    response = await http.post("/agents/translator/invoke", json=items)
    assert (response.status_code, response.json()) == (200, [{"translated": "fr:a"}, ["b", "c"], []])
    keyed = {"json": [{"text": "a"}, {"text": "b"}], "headers": {"idempotency-key": "k"}}
    first, second = [await http.post("/agents/translator/invoke?operation=later", **keyed) for _ in range(2)]
    assert first.status_code == 202
    assert len({task["id"] for task in first.json() + second.json()}) == 2


async def test_a_batch_that_partly_fails_is_no_success_and_reports_every_item(http):
    response = await http.post("/agents/translator/invoke", json=[{"text": "a"}, {"text": "rude"}, {}, 7])
    assert (response.status_code, response.json()["error"]["code"]) == (409, "batch-failed")
    good, *bad = response.json()["results"]
    assert good == {"status": 200, "output": {"translated": "fr:a"}}
    assert [one["error"]["code"] for one in bad] == ["refused", "invalid-input", "malformed"]


async def test_a_batch_is_bounded_by_the_limits_of_single_calls(web):
    http = await web(agents, no_tls=True, no_grpc=True, rate_limit="4/hour", max_message=300)
    long = await http.post("/agents/translator/invoke", json=[{"operation": "spell", "text": "a" * 150}])
    assert long.json()["results"][0]["code"] == "too-large"
    response = await http.post("/agents/translator/invoke", json=[{"text": "a"}] * 5)
    assert sorted(one["status"] for one in response.json()["results"]) == [200, 200, 200, 429, 429]


@pytest.mark.parametrize(
    ("settings", "allowed"), [({}, 2), ({"rate_limit": "3/hour"}, 3), ({"rate_limit": "off"}, 5)]
)
async def test_search_has_a_default_rate_limit_that_the_flag_replaces(web, monkeypatch, settings, allowed):
    monkeypatch.setattr("agentserve.server.features.search.SEARCH_LIMIT", "2/hour")
    http = await web(agents, no_tls=True, no_grpc=True, **settings)
    answers = [await http.post("/agents/search", json={"query": "a"}) for _ in range(5)]
    assert [one.status_code for one in answers] == [200] * allowed + [429] * (5 - allowed)
    assert all("retry-after" in one.headers and one.json()["error"] for one in answers[allowed:])


async def test_an_agent_may_be_called_search(web):
    http = await web(Agent("search", skills=[detect]), no_tls=True, no_grpc=True)
    assert (await http.get("/agents/search")).json()["name"] == "search"
    assert ids(await http.post("/agents/search", json={"query": "alphabet"}), "results") == ["search"]


async def test_search_is_an_operation_on_other_transports(http):
    async with connect(f"{http.server.addresses.websocket}/ws", proxy=None) as socket:
        await socket.send(json.dumps({"id": 1, "op": "agents.search", "query": "arithmetic"}))
        assert json.loads(await socket.recv())["data"]["results"][0]["id"] == "maths"


def test_start_up_loads_none_of_it(tmp_path):
    program = """
import asyncio, sys
from agentserve import Agent, Server
def hello() -> str: ...
async def main():
    async with Server(Agent("a", skills=[hello])).lifespan():
        print(*[name for name in sys.modules if name.startswith(("agentserve.registry", "limits"))])
asyncio.run(main())
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == ""
