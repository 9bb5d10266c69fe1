"""Publishing to a registry, and searching it."""

import asyncio
import json
from urllib.parse import quote

import pytest

from agentserve import Client, Problem, Server, SetupError, SyncClient
from agentserve.registry.agent import agents as registry_agents
from tests.support.fixtures.registry import ADMIN, ANN, BOB, CLERK, READER, bearer, record
from tests.support.waiting import until

RECORDS = [
    record(
        capabilities=["translation", "language"],
        supported_languages=["en", "fr"],
        authentication="API Key",
        provider="ExampleAI",
        inputs={"text": "string"},
    ),
    record(
        "spanish",
        description="Translates English text to Spanish.",
        capabilities=["translation"],
        supported_languages=["en", "es-MX"],
        authentication={"type": "OAuth2"},
        provider={"name": "Other"},
    ),
    record(
        "kitchen",
        description="Helps a cook.",
        operations=[
            {"name": "findRecipe", "description": "Find a recipe for some ingredients."},
            {"name": "scale", "description": "Scale a recipe to more people."},
        ],
    ),
]


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store(request):
    return None if request.param == "sqlite" else request.getfixturevalue(f"{request.param}_store_url")


@pytest.fixture
async def filled(registry):
    http = await registry(keys=True)
    assert (await http.post("/agents", json=RECORDS, headers=ANN)).json()["created"] == 3
    return http


async def found(http, headers=None, **request):
    response = await http.post("/agents/search", json=request, headers=headers)
    return [result["id"] for result in response.json()["results"]]


async def test_an_entry_is_created_updated_and_deleted_and_replicas_see_each_step(registry, store):
    one, other = await registry(store=store), await registry(store=store)
    created = await one.post("/agents", json=record(extra={"big": 2**70}), headers=ADMIN)
    assert (created.status_code, created.headers["location"]) == (201, f"{one.base_url}/agents/translator")
    shown = (await other.get("/agents/translator")).json()
    assert (shown["extra"], shown["registry"]["callable"]) == ({"big": 2**70}, True)
    put = await other.put("/agents/translator", json=shown | {"description": "Bakes bread."}, headers=ADMIN)
    assert put.status_code == 200
    assert (await found(one, query="bread"), await found(one, query="French")) == (["translator"], [])
    patched = (
        await one.patch("/agents/translator", json={"tags": ["a"], "extra": None}, headers=ADMIN)
    ).json()
    assert (patched["tags"], patched["description"], "extra" in patched) == (["a"], "Bakes bread.", False)
    assert (await other.delete("/agents/translator", headers=ADMIN)).status_code == 204
    assert (await one.get("/agents/translator")).status_code == 404
    assert ((await one.get("/agents")).json()["count"], await found(one, query="bread")) == (0, [])
    assert (await one.post("/agents", json=record(), headers=ADMIN)).status_code == 201


async def test_of_two_publishers_who_race_for_an_id_one_wins(registry, store):
    one, other = await registry(keys=True, store=store), await registry(keys=True, store=store)
    for name in "abcde":
        answers = await asyncio.gather(
            one.post("/agents", json=record(name), headers=ANN),
            other.post("/agents", json=record(name), headers=BOB),
        )
        assert sorted(answer.status_code for answer in answers) == [201, 403]


async def test_a_replica_that_missed_a_forgotten_deletion_reads_everything_again(
    registry, store, monkeypatch
):
    monkeypatch.setattr("agentserve.registry.catalogue.catalogue.CHANGES_KEPT", 1)
    one, other = await registry(store=store), await registry(store=store)
    await one.post("/agents", json=[record("gone"), record("kept")], headers=ADMIN)
    assert await found(other) == ["gone", "kept"]
    async with other.server.runtime.services["catalogue"]._catalogue._catching_up:
        await one.delete("/agents/gone", headers=ADMIN)
        await one.post("/agents", json=[record("x"), record("y")], headers=ADMIN)
    assert await found(other) == ["kept", "x", "y"]


async def test_while_redis_is_down_search_goes_on_and_writes_are_refused(registry, redis_server):
    http = await registry(store=redis_server.url, rate_limit="off")
    await http.post("/agents", json=record(), headers=ADMIN)
    redis_server.kill()
    assert (await http.post("/agents", json=record("new"), headers=ADMIN)).status_code == 503
    assert await found(http, query="French") == ["translator"]
    assert "catalogue" in (await http.get("/readyz")).json()["checks"]
    redis_server.start()

    async def written():
        return (await http.post("/agents", json=record("new"), headers=ADMIN)).is_success

    await until(written)
    assert await found(http) == ["new", "translator"]


async def test_a_damaged_file_stops_start_up(registry, tmp_path):
    (tmp_path / "mine-catalogue.db").write_text("not a database, though long enough to have a header" * 9)
    with pytest.raises(SetupError, match=r"mine-catalogue\.db cannot be used"):
        await registry(store=f"sqlite:///{tmp_path}/mine.db")


BAD_RECORDS = [
    ({"name": None}, "/name"),
    ({"id": None}, "/id"),
    ({"endpoint": None}, "/endpoint"),
    ({"description": " "}, "/description"),
    ({"id": 7}, "/id"),
    ({"id": "search"}, "/id"),
    ({"id": "a/invoke"}, "/id"),
    ({"id": "a\nb"}, "/id"),
    ({"id": "../x"}, "/id"),
    ({"capabilities": "translation"}, "/capabilities"),
    ({"tags": ["a", 5]}, "/tags/1"),
    ({"endpoint": "not a url"}, "/endpoint"),
    ({"endpoint": "example.com"}, "/endpoint"),
    ({"endpoint": "https://h:port/"}, "/endpoint"),
    ({"endpoint": "https://user:secret@example.com/"}, "/endpoint"),
    ({"authentication": 5}, "/authentication"),
    ({"private": "no"}, "/private"),
    ({"operations": [{"description": "x"}]}, "/operations/0/name"),
    ({"operations": ["a"]}, "/operations/0"),
    ({"operations": [{"name": "a"}, {"name": "a"}]}, "/operations"),
]


async def test_a_bad_record_is_refused_with_the_field_named(registry):
    http = await registry()
    for change, pointer in BAD_RECORDS:
        problem = (await http.post("/agents", json=record() | change, headers=ADMIN)).json()
        assert (problem["status"], problem["errors"][0]["pointer"]) == (400, pointer)
        assert pointer in problem["error"]["message"]
        assert "secret" not in str(problem)
    text = '{"id":"a","name":"a","description":"a","endpoint":"/a","score":[NaN]}'
    assert (await http.post("/agents", content=text, headers=ADMIN)).json()["errors"][0][
        "pointer"
    ] == "/score/0"
    for body, pointer in (([record(), {}], "/1/id"), ([record(), record()], "/1/id"), ([], ""), ("a", "")):
        assert (await http.post("/agents", json=body, headers=ADMIN)).json()["errors"][0][
            "pointer"
        ] == pointer
    assert (await http.put("/agents/other", json=record(), headers=ADMIN)).json()["errors"][0][
        "pointer"
    ] == "/id"
    assert (await http.post("/agents", json=record(more="a" * 2**20), headers=ADMIN)).status_code == 413
    assert await found(http) == []


@pytest.mark.parametrize(
    "entry_id", ["https://example.com/agents/a?b#c", "urn:x:é 1", "v1/agent.json", "50%25"]
)
async def test_an_id_may_be_a_uri(registry, entry_id):
    http = await registry()
    created = await http.post("/agents", json=record(entry_id), headers=ADMIN)
    assert (await http.get(created.headers["location"])).json()["id"] == entry_id
    assert (await http.delete(f"/agents/{quote(entry_id, safe='')}", headers=ADMIN)).status_code == 204


async def test_writes_need_the_scope_or_the_admin_key(registry, tmp_path):
    http = await registry(keys=True)
    for headers, status in (({}, 401), (bearer("wrong"), 401), (READER, 403), (ANN, 201), (ADMIN, 200)):
        assert (await http.post("/agents", json=record(), headers=headers)).status_code == status
    assert (await http.delete("/agents/translator")).status_code == 401
    locked = await registry(admin_key=None)
    assert "--admin-key" in (await locked.post("/agents", json=record(), headers=ADMIN)).json()["detail"]


async def test_one_publisher_cannot_overwrite_anothers_entry(filled):
    theirs = record(description="Mine now.")
    for method, path in (
        ("POST", ""),
        ("PUT", "/translator"),
        ("PATCH", "/translator"),
        ("DELETE", "/translator"),
    ):
        assert (await filled.request(method, f"/agents{path}", json=theirs, headers=BOB)).status_code == 403
    assert (await filled.post("/agents", json=[record("bobs"), theirs], headers=BOB)).status_code == 403
    assert await found(filled, query="mine bobs") == []
    # The admin's correction leaves the entry with its publisher.
    await filled.patch("/agents/translator", json={"tags": ["checked"]}, headers=ADMIN)
    assert (await filled.delete("/agents/translator", headers=ANN)).status_code == 204


async def test_private_entries_are_in_no_list_count_or_search(registry):
    http = await registry(keys=True)
    entries = [
        record("open"),
        record("staff", private=True),
        record("scoped", private=True, scopes=["finance"]),
        record("tenants", tenant="acme"),
        record("others", tenant="globex"),
    ]
    await http.post("/agents", json=entries, headers=ANN)
    everything = {entry["id"] for entry in entries}
    for headers, visible in (
        ({}, {"open"}),
        (READER, {"open", "staff"}),
        (CLERK, everything - {"others"}),
        (ANN, everything),
        (ADMIN, everything),
    ):
        for request in ({"query": "translate"}, {"query": "translate", "ranked": False}, {}):
            answer = (await http.post("/agents/search", json=request, headers=headers)).json()
            assert ({one["id"] for one in answer["results"]}, answer["count"]) == (visible, len(visible))
        listed = (await http.get("/agents", headers=headers)).json()
        assert ({one["id"] for one in listed["agents"]}, listed["count"]) == (visible, len(visible))
        if headers is not ADMIN:
            by_skill = (
                await http.post("/registry/search", json={"query": "translate"}, headers=headers)
            ).json()
            assert {one["id"] for one in by_skill["results"]} == visible
        for name in everything - visible:
            hidden = [
                await http.get(f"/agents/{name}", headers=headers),
                await http.post(f"/agents/{name}/invoke", json={}, headers=headers),
            ]
            assert {one.json()["detail"] for one in hidden} == {f"There is no agent {name!r}."}
    assert (await http.get("/agents", headers=bearer("wrong"))).status_code == 401


async def test_every_field_of_a_search(filled):
    request = {"query": "translate English to Spanish", "top": 1, "include_metadata": True}
    answer = (await filled.post("/agents/search", json=request)).json()
    assert (answer["query"], answer["top"], answer["skip"], answer["count"]) == (request["query"], 1, 0, 2)
    assert answer["search_time"] >= 0
    (best,) = answer["results"]
    assert (best["id"], best["name"], best["description"]) == (
        "spanish",
        "Spanish",
        RECORDS[1]["description"],
    )
    assert best["metadata"]["provider"] == {"name": "Other"}
    (second,) = (await filled.post("/agents/search", json={"query": request["query"], "skip": 1})).json()[
        "results"
    ]
    assert 0 < second["score"] < best["score"] <= 1
    assert "metadata" not in second
    unranked = (await filled.post("/agents/search", json={"query": "French text", "ranked": False})).json()
    assert [(one["id"], one.get("score")) for one in unranked["results"]] == [
        ("spanish", None),
        ("translator", None),
    ]


async def test_unranked_pages_neither_overlap_nor_leave_a_match_out(registry):
    http = await registry()
    # The later the name, the better the match.
    records = [
        record(f"n{number:03}", description="tea " + "cake " * (150 - number)) for number in range(150)
    ]
    await http.post("/agents", json=records, headers=ADMIN)
    pages = [await found(http, query="tea", ranked=False, top=50, skip=skip) for skip in (0, 50, 100)]
    assert [entry_id for page in pages for entry_id in page] == [one["id"] for one in records]


async def test_the_public_list_is_the_same_for_every_caller(filled):
    await filled.post("/agents", json=record("a-secret", private=True), headers=ANN)
    assert (await filled.get("/agents", headers=ANN)).json()["count"] == 4
    first = (await filled.get("/agents/public?top=2", headers=ANN)).json()
    second = (await filled.get(first["next"], headers=ANN)).json()
    assert [one["id"] for one in first["agents"] + second["agents"]] == ["kitchen", "spanish", "translator"]


async def test_search_at_the_level_of_skills(filled):
    answer = (await filled.post("/agents/search", json={"query": "scale a recipe", "level": "skill"})).json()
    assert [(one["id"], one["operation"]) for one in answer["results"]] == [
        ("kitchen", "scale"),
        ("kitchen", "findRecipe"),
    ]
    assert answer["results"][0]["score"] > answer["results"][1]["score"]
    assert (await filled.post("/agents/search", json={"level": "skill"})).status_code == 400


async def test_filters(filled):
    for filters, expected in [
        ({"capability": "Translation"}, ["spanish", "translator"]),
        ({"capabilities": ["translation", "language"]}, ["translator"]),
        ({"supported_language": "es"}, ["spanish"]),
        ({"language": "es-mx", "capability": "language"}, []),
        ({"authentication": "none"}, ["kitchen"]),
        ({"authentication": ["api_key", "oauth2"]}, ["spanish", "translator"]),
        ({"provider": "other"}, ["spanish"]),
        ({"inputs": {"text": "string"}}, ["translator"]),
        ({"operation": "scale"}, ["kitchen"]),
        ({"colour": "red"}, []),
        ({"capabilities": [], "provider": None}, ["kitchen", "spanish", "translator"]),
    ]:
        assert await found(filled, filters=filters) == expected
        assert sorted(await found(filled, query="translate recipe", filters=filters)) == expected
    for filters in ({"description": "a"}, {"tags": list(range(200))}, ["a"]):
        refused = await filled.post("/agents/search", json={"filters": filters})
        assert refused.json()["errors"][0]["pointer"].startswith("/filters")


async def test_a_claim_is_shown_as_one_and_never_ranks(registry):
    http = await registry()
    claim = {"verified": True, "quality_score": 5, "note": "best translates French"}
    proud = record("proud", name="T", certification=claim, registry={"callable": False})
    await http.post("/agents", json=[record("plain", name="T"), proud], headers=ADMIN)
    results = (await http.post("/agents/search", json={"query": "best verified French"})).json()["results"]
    by_id = {one["id"]: one for one in results}
    assert by_id["proud"]["score"] == by_id["plain"]["score"]
    assert (by_id["proud"]["claims"], by_id["proud"]["callable"]) == ({"certification": claim}, True)


async def test_limits_count_each_caller(registry):
    http = await registry(keys=True, rate_limit="2/hour")
    statuses = [(await http.post("/agents/search", headers=key)).status_code for key in (ANN, ANN, ANN, BOB)]
    assert statuses == [200, 200, 429, 200]


async def test_the_catalogue_is_bounded(registry):
    http = await registry(max_entries=1)
    assert [(await http.post("/agents", json=record(name), headers=ADMIN)).status_code for name in "aba"] == [
        201,
        507,
        200,
    ]


async def test_without_its_model_it_says_so_and_stays_lexical(registry, tmp_path):
    http = await registry(embedding_model=str(tmp_path))
    assert any(note.startswith("Search is lexical only. ") for note in http.server.runtime.notes)
    assert (await http.post("/agents/search", json={"query": "a"})).json()["method"] == "lexical"


async def test_vectors_are_stored_and_made_for_entries_that_lack_them(registry, store, monkeypatch):
    import numpy as np

    class Embedder:
        """Reads a text as being about food, or not."""

        dimensions, fingerprint, texts = 2, b"two", []

        def embed(self, text):
            self.texts.append(text)
            return np.array([[1, 0] if "cook" in text or "hungry" in text else [0, 1]], np.float32)

    lexical = await registry(store=store)
    await lexical.post("/agents", json=RECORDS, headers=ADMIN)
    monkeypatch.setattr("agentserve.registry.ranking.Embedder.load", lambda name: Embedder())
    hybrid = await registry(store=store, embedding_model="two")
    await hybrid.post("/agents", json=record("new"), headers=ADMIN)
    Embedder.texts.clear()
    restarted = await registry(store=store, embedding_model="two")
    assert (await found(restarted, query="hungry"))[0] == "kitchen"
    assert Embedder.texts == ["hungry"]


async def test_an_open_gateway_beyond_this_machine_stops_start_up(tmp_path, monkeypatch):
    monkeypatch.setattr("agentserve.server.runtime.is_loopback", lambda host: False)
    server = Server(registry_agents, port=0, no_grpc=True, no_tls=True, state_dir=tmp_path, admin_key="k")
    with pytest.raises(SetupError, match="--allow-anonymous"):
        await server.__aenter__()


async def test_the_clients_search(filled):
    await filled.post("/agents", json=record("secret", private=True), headers=ANN)
    url = str(filled.base_url)
    async with Client(allow_networks="127.0.0.0/8", token="reader-key") as client:
        hits = await client.search(url, "translate recipe", filters={"authentication": "none"}, top=1)
        assert (len(hits), hits.total) == (1, 2)
        with pytest.raises(Problem, match="/top"):
            await client.search(f"{url}/agents", top=-1)
        with pytest.raises(Problem, match="looks like https"):
            await client.search("ftp://example.com")

    def blocking():
        with SyncClient(allow_networks="127.0.0.0/8") as client:
            return client.search(f"agent+{url}", "scale")

    (hit,) = await asyncio.to_thread(blocking)
    assert (hit.id, hit.name, hit.skill, 0 < hit.score <= 1) == ("kitchen", "Kitchen", "scale", True)
    async with Client() as client:
        with pytest.raises(Problem, match="allow_networks"):
            await client.search(url)


async def test_the_audit_log_names_who_did_what_and_keeps_no_query(registry, tmp_path):
    http = await registry(keys=True, audit_dir=tmp_path / "audit")
    await http.post("/agents", json=record(), headers=ANN)
    await found(http, READER, query="my illness")
    await http.post("/agents/translator/invoke", json={"text": "my illness"})
    await http.server.__aexit__(None, None, None)
    text = "".join(path.read_text() for path in (tmp_path / "audit").iterdir())
    lines = text.splitlines()
    assert [json.loads(line)["op"] for line in lines] == ["agents.put", "agents.search", "agents.invoke"]
    assert [json.loads(line).get("agent") for line in lines] == ["translator", None, "translator"]
    assert ('"ann"' in lines[0], '"reader"' in lines[1], "illness" in text) == (True, True, False)
