import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from agentserve import Server
from agentserve.server.targets import load_agents
from tests.support.manual import examples
from tests.support.model_server import Answer, ModelServer, call
from tests.support.processes import FREE_PORTS, ROOT, ServerProcess
from tests.support.wires.unix import Wire

LIBRARY = ROOT / "examples/library.py"
COMMANDS = examples("demo.md", __file__)
EXPECTED = [
    "From rate-limits.md",
    "From rate-limits.md",
    '"excerpt"',
    '"data":"# The wire',
    '"documents"',
    "excerpt",
    '"excerpt"',
    '"excerpt"',
    "'heading'",
]


@pytest.fixture
def demo(tmp_path, monkeypatch):
    """Starts `scripts/demo`, in this environment instead of one that it installs."""
    monkeypatch.delenv("LIBRARY_MODEL", raising=False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    for name in ("docs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    with (scripts / "setup.sh").open("a") as setup:
        setup.write("environment() { :; }\nprogram() { :; }\n")
    started = []

    def start(*flags, **env):
        started.append(ServerProcess([*FREE_PORTS, *flags], tmp_path, env, [scripts / "demo"]))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.mark.parametrize("grpcurl", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_commands_in_the_docs(demo, grpcurl):
    server = demo("--mqtt", "local").ready()
    assert "`chat` uses an offline stand-in" in server.stderr
    assert all(f"/-/{name}/" in server.stderr for name in ("ag-ui", "openai", "vercel"))
    env = {
        **os.environ,
        "HTTP": urlsplit(server.addresses.http).netloc,
        "GRPC": urlsplit(server.addresses.grpc).netloc,
        "MQTT_PORT": str(urlsplit(server.addresses.mqtt).port),
        "SOCKET": server.addresses.unix,
        "CA": server.ca,
    }
    for command, expected in zip(COMMANDS, EXPECTED, strict=True):
        if command.startswith("grpcurl") == grpcurl:
            done = subprocess.run(
                ["bash", "-ec", command], env=env, capture_output=True, text=True, timeout=60
            )
            assert (done.returncode, expected in done.stdout) == (0, True), (
                command,
                done.stdout,
                done.stderr,
            )


async def test_it_uses_the_model_that_it_is_given(demo, stack):
    model = stack.enter_context(ModelServer())
    model.scripts["Tell me."] = [
        Answer(calls=(call("read", doc="../README.md", heading="Limits"),)),
        Answer(calls=(call("read", doc="tasks.md", heading="No such"),)),
        Answer(calls=(call("read", doc="tasks.md", heading="Replay"),)),
    ]
    server = demo("--model=openai-chat:own", "--no-grpc", OPENAI_BASE_URL=model.url, OPENAI_API_KEY="key")
    wire = Wire(server.ready())
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    answer = (await (await turn(wire, "Tell me.")).last())["data"]
    assert re.search("has no document.*has no section.*A resumable skill runs again", answer, re.S)
    assert {request.body["model"] for request in model.requests} == {"own"}
    assert ("`chat` uses openai-chat:own." in server.stderr, server.addresses.grpc) == (True, None)


@pytest.mark.parametrize("flags", [["--model"], ["--model="], ["--model", "--no-grpc"]])
def test_the_model_needs_a_name(demo, flags):
    assert demo(*flags).wait_for("--model takes a model's name").process.wait() == 2


def test_without_pydantic_ai_it_has_its_other_skills(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    monkeypatch.delenv("LIBRARY_MODEL", raising=False)
    example = runpy.run_path(str(LIBRARY))
    assert list(Server(example["agents"]).catalog.agents["library"].skills) == [
        "search",
        "read",
        "index",
        "look_up",
    ]
    assert "needs agentserve's `pydantic-ai` extra" in example["about_chat"]
    monkeypatch.setenv("LIBRARY_MODEL", "test")
    with pytest.raises(ImportError):
        runpy.run_path(str(LIBRARY))


@pytest.fixture
async def shelf(tmp_path, monkeypatch, serve, stack):
    folder = tmp_path / "shelf"
    (folder / "sub").mkdir(parents=True)
    (folder / "tea.md").write_text(
        "# Brewing\r\n\r\nSteep the tea. Tea likes hot water.\r\n", "utf-16", newline=""
    )
    (folder / "sub/coffee.txt").write_text("Grind the beans, then add water.\n\nServe.", "utf-8-sig")
    (folder / "old.txt").write_bytes("café".encode("latin-1"))
    (tmp_path / "secret.md").write_text("password")
    (folder / "link.md").symlink_to(tmp_path / "secret.md")
    monkeypatch.delenv("LIBRARY_MODEL", raising=False)
    monkeypatch.setenv("LIBRARY_DIR", str(folder))
    monkeypatch.setattr(sys, "path", list(sys.path))
    wire = Wire(await serve(load_agents(str(LIBRARY))))
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    wire.folder = folder
    return wire


async def search(shelf, query):
    return [hit["doc"] for hit in await shelf.result("search", {"query": query}, agent=None)]


async def turn(wire, text):
    """Follows the turn's task."""
    meta = {"x-conversation-id": "a-conversation-of-the-tests"}
    task = (await wire.call("chat", {"message": text}, agent=None, meta=meta))["data"]["id"]
    return await wire.open(op="task.watch", task=task, agent=None)


async def test_the_stand_in_answers_from_the_documents_and_says_what_it_is(shelf):
    *events, result = await (await turn(shelf, "How do I steep tea?")).rest()
    parts = [event["data"] for event in events if event["event"] == "chunk"]
    assert [part["name"] for part in parts if isinstance(part, dict) and "name" in part] == ["search", "read"]
    assert result["data"] == "".join(part for part in parts if isinstance(part, str))
    assert result["data"].startswith('From tea.md, under "Brewing":\n\nSteep the tea. Tea likes hot water.')
    (shelf.folder / "tea.md").unlink()
    for text, expected in [("beans", "Grind"), ("gin", "Nothing in the library"), ("steep", "Run `index`")]:
        answer = (await (await turn(shelf, text)).last())["data"]
        assert (expected in answer, "This is an offline stand-in" in answer) == (True, True), answer


async def test_search_ranks_and_takes_any_text(shelf):
    assert await search(shelf, "water teas") == ["tea.md", "sub/coffee.txt"]
    assert await search(shelf, '"bean* NEAR(') == ["sub/coffee.txt"]
    assert await search(shelf, "password") == await search(shelf, "???") == []


async def test_reading_is_confined_to_the_folder(shelf, tmp_path):
    frames = await (await shelf.open("read", {"doc": "sub/coffee.txt"}, agent=None)).rest()
    assert [frame["data"] for frame in frames] == ["Grind the beans, then add water.\n\n", "Serve.", None]
    for doc in ("../secret.md", str(tmp_path / "secret.md"), "link.md", "sub", "a\0.md", "x" * 5000):
        assert (await shelf.problem("read", {"doc": doc}, agent=None))["status"] == 404


async def test_indexing_is_a_task_that_names_what_it_skipped(shelf):
    (shelf.folder / "new.md").write_text("Cocoa")
    task = (await shelf.call("index", agent=None))["data"]["id"]
    *events, result = await (await shelf.open(op="task.watch", task=task, agent=None)).rest()
    assert [event["data"]["done"] for event in events if event["event"] == "progress"][-1] == 4
    assert result["data"] == {
        "documents": 3,
        "sections": 3,
        "skipped": {"old.txt": "old.txt is not UTF-8 text. Save it as UTF-8."},
    }
    assert await search(shelf, "cocoa") == ["new.md"]


async def test_it_asks_which_document_is_meant(shelf):
    call = await shelf.open("look_up", {"topic": "water"}, agent=None)
    question = (await call.next())["data"]
    assert question["schema"]["enum"] == ["sub/coffee.txt", "tea.md"]
    await call.send("answer", question=question["id"], data="tea.md")
    assert (await call.last())["data"]["heading"] == "Brewing"
