"""Files at the command line."""

import hashlib
import math
import sys

import pytest

from agentserve import Agent, Blob, Context, File, Message, Progress
from agentserve.cli.stdin import Stdin
from agentserve.cli.terminal import Terminal
from agentserve.messages import FilePart
from tests.support.files_app import docs
from tests.support.fixtures.client import address_of

desk = Agent("desk")


@desk.skill
async def greet(who: File | str) -> File | str:
    return who


@desk.skill
async def names(stored: list[Blob], inline: File, either: Blob | str = "") -> list[object]:
    return [[blob.name for blob in stored], inline, isinstance(either, Blob)]


@desk.skill
async def talk(message: Message, ctx: Context) -> Message:
    files = [part.file for part in message.parts if isinstance(part, FilePart)]
    copy = await ctx.files.put(files[0], name="../copy")
    return Message.of(type(files[0]).__name__, FilePart(file=copy), role="assistant")


@pytest.fixture
async def server(serve, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("AGENTSERVE_TOKEN", "ann")
    (tmp_path / "here/a.txt").write_text("hello")
    return await serve([docs, desk], no_grpc=True, max_message=100_000)


async def test_put_get_and_delete(server, shell, tmp_path):
    uri, here = address_of(server, "docs"), tmp_path / "here"
    put = await shell("files", "put", uri, "a.txt")
    assert (put.value["name"], put.value["size"], put.err) == ("a.txt", 5, "")
    (here / "a.txt").write_text("mine")
    refused = await shell("files", "get", uri, put.value["id"])
    assert (refused.code, "--overwrite" in refused.err, (here / "a.txt").read_text()) == (2, True, "mine")
    await shell("files", "get", uri, put.value["id"], "--overwrite")
    assert (here / "a.txt").read_text() == "hello"

    piped = (await shell("files", "put", uri, "-", "--name", "../.b\u202e", stdin=b"piped")).value
    assert (await shell("files", "get", uri, piped["id"])).value["path"] == "_.b_"
    assert (await shell("files", "get", uri, piped["id"], "-o", "-")).out == "piped"
    assert "cannot be written" in (await shell("files", "get", uri, piped["id"], "-o", "no/such")).err
    assert sorted(path.name for path in here.iterdir()) == ["_.b_", "a.txt"]
    assert (await shell("files", "delete", uri, piped["id"])).code == 0
    assert (await shell("files", "get", uri, piped["id"], "-o", "c")).code == 1
    assert (await shell("files", "put", uri, "absent")).code == 2


async def test_a_terminal_gets_a_bar(server, shell, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "5/5 bytes" in (await shell("files", "put", address_of(server, "docs"), "a.txt")).err


@pytest.mark.parametrize("done", [10**400, math.nan], ids=["huge", "nan"])
def test_progress_that_no_bar_can_draw_is_written(done, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with Terminal(Stdin(), as_json=False) as terminal:
        terminal._show_progress(Progress(done, 5, "far"))
    assert f"[{done}/5] far" in capsys.readouterr().err


async def test_call_takes_paths_and_saves_files(server, shell, tmp_path):
    uri, out = address_of(server, "docs"), tmp_path / "out"
    made = (await shell("call", f"{uri}/shout", "source=a.txt", "--save-files", out)).value
    task = (await shell("call", f"{uri}/shout", "source=@a.txt", "--detach")).value["id"]
    await shell("tasks", "result", uri, task, "--save-files", out)
    await shell("call", f"{uri}/pages", "count=1", "--save-files", out)
    assert (await shell("call", f"{uri}/digest", f"source={made['id']}")).value == hashlib.sha256(
        b"HELLO"
    ).hexdigest()
    assert (await shell("call", f"{uri}/digest", "source=absent")).code == 2

    assert (await shell("call", address_of(server, "desk/greet"), "who=@a.txt")).value == "@a.txt"

    given = [address_of(server, "desk/names"), "stored=a.txt", "inline=a.txt"]
    assert (await shell("call", *given, "either=a.txt", "--save-files", out)).value[::2] == [["a.txt"], False]
    assert (await shell("call", *given, "stored=a.txt", "either=@a.txt")).value[::2] == [["a.txt"] * 2, True]
    saved = {path.name: path.read_text() for path in out.iterdir()}
    assert saved == {"out.txt": "HELLO", "2-out.txt": "HELLO", "0.txt": "page 0", "a.txt": "hello"}


@pytest.mark.parametrize(("size", "kind"), [(10, "File"), (200_000, "Blob"), (13 * 2**20, "Blob")])
async def test_chat_uploads_what_does_not_fit_a_message(server, shell, tmp_path, size, kind):
    (tmp_path / "big").write_bytes(b"x" * size)
    flags = ["--attach", tmp_path / "big", "--save-files", tmp_path / "out"]
    chat = await shell("chat", address_of(server, "desk/talk"), *flags, stdin=b"look\n")
    assert chat.out.strip() == kind, chat.err
    assert (tmp_path / "out/_copy").stat().st_size == size
