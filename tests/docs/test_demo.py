import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from agentserve.server.targets import load_agents
from tests.support.processes import ROOT
from tests.support.wires.unix import Wire

LIBRARY = ROOT / "examples/library.py"
COMMANDS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/demo.md").read_text(), re.M | re.S)
EXPECTED = [
    '"excerpt"',
    '"data":"# The wire',
    '"documents"',
    "excerpt",
    '"excerpt"',
    '"excerpt"',
    "'heading'",
]


@pytest.mark.parametrize("grpcurl", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_commands_in_the_docs(run, grpcurl):
    server = run(f"{LIBRARY}:agents", "--mqtt", "local").ready()
    env = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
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
    monkeypatch.setenv("LIBRARY_DIR", str(folder))
    monkeypatch.setattr(sys, "path", list(sys.path))
    wire = Wire(await serve(load_agents(str(LIBRARY))))
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    wire.folder = folder
    return wire


async def search(shelf, query):
    return [hit["doc"] for hit in await shelf.result("search", {"query": query}, agent=None)]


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
