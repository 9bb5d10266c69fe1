"""`agentserve chat`, on pipes and in a real terminal."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import pytest

from agentserve import Agent, Context, File, Message
from agentserve.messages import FilePart
from tests.support import talking
from tests.support.fixtures.client import address_of
from tests.support.processes import ROOT
from tests.support.waiting import until

# As a shell would, it makes the terminal the program's own, so that Ctrl-C there is a signal.
IN_TERMINAL = (
    "import fcntl, signal, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "signal.signal(signal.SIGINT, signal.default_int_handler); from agentserve.cli import main; main()"
)
RESUMABLE = "from tests.support.talking import make\nagent = make(task=True, resume=True)"


class Screen:
    def __init__(self, *arguments):
        self._terminal, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", IN_TERMINAL, "chat", *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            env={**os.environ, "PYTHONPATH": str(ROOT), "NO_COLOR": ""},
            start_new_session=True,
        )
        self._theirs, self._unread = theirs, b""

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)
        os.close(self._theirs)

    async def type(self, keys, expected):
        """What is shown up to and with the expected text."""
        os.write(self._terminal, keys.encode())

        def shown():
            while select.select([self._terminal], [], [], 0)[0]:
                self._unread += os.read(self._terminal, 65536)
            return expected.encode() in self._unread

        await until(shown, expected)
        before, found, self._unread = self._unread.partition(expected.encode())
        return (before + found).decode()


@pytest.fixture
def screen(stack, no_system_authorities):
    def start(*arguments):
        stack.callback((started := Screen(*arguments)).close)
        return started

    return start


@pytest.fixture
async def uri(serve):
    return address_of(await serve(talking.make(talking.by_token), no_grpc=True), "desk")


@pytest.fixture
def chat(shell, uri):
    return lambda lines, *flags, who="ann": shell("chat", uri, "--token", who, *flags, stdin=lines.encode())


def id_in(text):
    return re.search(r"conversation (\w{24})", text)[1]


async def test_in_a_terminal(uri, screen, shell, tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    ann = screen(uri, "--token", "ann")
    conversation = id_in(await ann.type("", "\n> "))
    await ann.type("hang\n", "Once upon")
    assert "Stopped." in await ann.type("\x03", "\n> ")
    await ann.type("half a line\x03", "\n> ")
    await ann.type("/attach missing\n", "missing cannot be read")
    await ann.type(f"/attach {tmp_path}/a.txt\ntwo\n", "Heard: hang|two +a.txt=abc\r\n> ")
    assert '\x1b[2m[forecast {"city": "Oslo"}]' in await ann.type("weather\n", "It rains.")
    await ann.type("", "> ")
    assert not re.search(
        "[\x1b\x07]|\rplain", re.sub(r"\x1b\[[02]m", "", await ann.type("escape\n", "\ttext"))
    )
    await ann.type("fail\n", "Out of credit.")

    await ann.type("refund\n", "One moment.\r\n")
    await ann.type("", "Refund it? [y/n, optional note] ")
    await ann.type("\x03", "Stopped.")
    await ann.type("refund\n", "[y/n, optional note] ")
    for _ in range(2):
        await ann.type("maybe\n", "[y/n, optional note] ")
    await ann.type("maybe\n", "\n> ")
    await ann.type("next\n", "[y/n, optional note] ")
    await ann.type("y\n", "Refunded.")
    await ann.type("", "|refund|refund|next\r\n> ")
    await ann.type("\x04", "\n")
    await until(lambda: ann.process.poll() == 0)
    stored = await shell("conversations", "messages", uri, conversation, "--token", "ann")
    assert stored.out.splitlines()[:2] == ['user: "hang"', 'assistant: "Once upon"']


@pytest.mark.slow
async def test_a_turn_outlives_its_server(run, screen, tmp_path):
    (tmp_path / "desk.py").write_text(RESUMABLE)
    flags = ["--no-grpc", "--no-tls", "--lease", "1"]
    server = run("desk", *flags).ready()
    ann = screen(address_of(server, "desk", "http"))
    await ann.type("", "\n> ")
    await ann.type("refund\n", "[y/n, optional note] ")
    server.stop(signal.SIGKILL)
    await ann.type("y\n", "y")
    run("desk", *flags, "--port", urlsplit(server.addresses.http).port).ready()
    await ann.type("", "Refunded.")
    await ann.type("thanks\n", "Heard: refund|thanks")


async def test_piped_lines(chat, shell, uri, tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    first = await chat("one\n\nweather\nrefund\nn\n", "--attach", tmp_path / "a.txt")
    assert (first.code, first.out) == (0, "Heard: one +a.txt=abc\nIt rains.\nOne moment.\nKept.\n")
    assert 'Better look.\n[forecast {"city": "Oslo"}]\n[succeeded: "rain"]\n[file map.png]\n' in first.err

    same = ["--conversation", id_in(first.err)]
    stranger = await chat("mine", *same, who="bob")
    assert (stranger.out, "weather" in stranger.err) == ("Heard: mine\n", False)
    failed = await chat("fail\nnever\n", *same)
    assert (failed.code, failed.out) == (1, "So far\n")
    assert "> weather\nIt rains. [file map.png]\n> refund\n" in failed.err

    left = await chat("refund\n", *same)
    assert left.code == 1 and "still open" in left.err
    resumed = await chat("y\nend\n", *same, "--quiet")
    assert resumed.out == "One moment.\nRefunded.\nHeard: one|weather|refund|refund|end\n"
    assert resumed.err == "Refund it? [y/n, optional note] \n"
    bare = await shell("chat", uri.removesuffix("/desk"), "--token", "ann", stdin=b"hi")
    assert bare.out == "Heard: hi\n"
    pieces = (await chat("weather", "--json")).lines
    assert [piece["type"] for piece in pieces][2:] == ["tool-call", "tool-result", "text", "text", "file"]


async def test_finding_the_skill_and_reading_any_reply(serve, shell, tmp_path):
    desk, many = Agent("desk"), Agent("many")

    @desk.skill
    @many.skill
    async def plain(said: Message) -> str:
        return said.text

    @many.skill(chunks=str)
    async def emitting(message: Message, ctx: Context) -> str:
        await ctx.emit("Once")
        return "Once"

    @many.skill
    async def filing(message: Message) -> AsyncIterator[FilePart]:
        yield FilePart(file=File(data=b"x", name="../.profile"))

    desk.skill(talking.add)
    root = address_of(await serve([desk, many], no_grpc=True), "")
    for path in ("desk", "desk/", "desk/plain", "many/plain"):
        done = await shell("chat", root + path, stdin="a\u200db\u202e".encode())
        assert done.out == "a\u200db\\u202e\n", done.err
    assert (await shell("chat", root + "many/emitting", stdin=b"hi")).out == "Once\n"
    assert "Name one of: plain, emitting, filing." in (await shell("chat", root + "many")).err
    assert "'add' is not a chat skill" in (await shell("chat", root + "desk/add")).err
    folder = tmp_path / "not" / "there"
    await shell("chat", root + "many/filing", "--save-files", folder, stdin=b"a\nb")
    assert sorted(os.listdir(folder)) == ["2-_.profile", "_.profile"]
