"""`agentserve call` and `agentserve tasks`."""

import asyncio
import contextlib
import json
import os
import pty
import signal
import socket
import sys

import pytest

from agentserve import Agent, Context, Principal
from tests.support.fixtures.client import address_of
from tests.support.processes import COMMAND, ROOT
from tests.support.sample import sample_agent
from tests.support.waiting import until

PARAMS = '{\n  "value": {"name": "Zoë 😀", "lines": "a\\r\\nb", "big": 1180591620717411303425}\n}\n'
SAVED = {
    "plain": PARAMS.encode(),
    "BOM and CRLF": PARAMS.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": PARAMS.replace("\n", "\r\n").encode("utf-16"),
    "unmarked UTF-16": PARAMS.encode("utf-16-be"),
}


@pytest.fixture
async def uri(serve, sample):
    return address_of(await serve(sample))


async def test_arguments_are_read_by_their_declared_types(shell, uri):
    for skill, arguments, result in [
        ("add", ["a=1", "b:=2"], 3),
        ("add?a=1&b=5", ["b=2"], 3),
        ("add", ['{"a": 1, "b": 5}', "b=2"], 3),
        ("text", ["value=007"], "007"),
        ("text", ["value=@me=you:="], "@me=you:="),
        ("text", ["value=\x1b[2J\x9b"], "\x1b[2J\x9b"),
        ("echo", ['value:=[1, "a"]'], [1, "a"]),
        ("total", ["numbers=5"], 5),
    ]:
        outcome = await shell("call", f"{uri}/{skill}", *arguments)
        assert outcome.value == result and outcome.out.strip().replace("\n", "").isprintable()
    assert (await shell("call", f"{uri}/text", "value=a b", "--raw")).out == "a b\n"
    assert (await shell("call", f"{uri}/facts", "--transport", "grpc")).value["transport"] == "grpc"
    assert (await shell("call", "agent+unix://sample/facts", "--json")).lines[0]["transport"] == "unix"


async def test_a_server_without_tls_needs_no_flag(shell, serve, sample):
    assert (await shell("call", f"{address_of(await serve(sample, no_tls=True))}/add", "a=1")).value == 1


async def test_json_files_as_people_save_them_give_the_same_call(shell, uri, tmp_path):
    file, expected = tmp_path / "my params.json", json.loads(PARAMS)["value"]
    for name, content in SAVED.items():
        file.write_bytes(content)
        assert (await shell("call", f"{uri}/echo", file)).value == expected, name
        assert (await shell("call", f"{uri}/echo", stdin=content)).value == expected, name
    for arguments in (["--file", file], [f"@{file}"], ["-"]):
        assert (await shell("call", f"{uri}/echo", *arguments, stdin=content)).value == expected
    assert (await shell("call", f"{uri}/echo", f"value:=@{file}")).value == {"value": expected}


async def test_a_wrong_argument_is_named_and_nothing_is_called(shell, uri, tmp_path, probe):
    file = tmp_path / "params.json"
    for content, cause in [
        ('{"a":\n"é"}'.encode("cp1252"), "params.json is not valid UTF-8 (line 2)"),
        (b'{"a":\n1,}', "a comma comes before a closing bracket (line 2"),
        ("{“a”: 1}".encode(), "typographic quotes"),
        (b'{"a": NaN}', "no NaN"),
        (b"// mine\n{}", "no comments"),
        (b"```json\n{}\n```", "Markdown fence"),
        (b"\r\n", "is empty"),
        (b"[1]", "JSON object"),
    ]:
        file.write_bytes(content)
        outcome = await shell("call", f"{uri}/facts", file)
        assert (outcome.code, cause in outcome.err) == (2, True), outcome.err
    for arguments, cause in [
        (["missing.json"], "No such file"),
        (["a"], "is not name=text"),
        (["a" * 300], "is not name=text"),
        (["@~no-such-user/a.json"], "No such file"),
        (["a:=nope"], "The value of a is not valid JSON"),
        (["a=\udce9"], "not valid UTF-8"),
        (["--meta", "note"], "name=value"),
        (["--transport", "smoke"], "transport is"),
        (["--key", file], "--cert"),
        (["--cert", file], "cannot be used"),
    ]:
        outcome = await shell("call", f"{uri}/facts", *arguments)
        assert (outcome.code, cause in outcome.err) == (2, True), outcome.err
    assert probe.log == []


async def test_a_pipe_that_is_still_empty_is_not_passed_over_in_silence(shell, serve):
    def page(size: int = 10) -> int:
        return size

    uri = address_of(await serve(Agent("sample", skills=[page])))
    early = await shell("call", uri, stdin=b"", left_open=True)
    assert (early.value, "Pass - to wait" in early.err) == (10, True)
    assert await shell("call", uri, stdin=b"") == (0, "10\n", "")


async def test_an_ascii_locale_does_not_cost_the_result(shell, uri):
    sys.stdout.reconfigure(encoding="ascii")
    try:
        outcomes = [
            await shell("call", f"{uri}/text", "value=Zoë", flag) for flag in ("--json", "--raw", "-q")
        ]
    finally:
        sys.stdout.reconfigure(encoding="utf-8")
    assert [outcome.out for outcome in outcomes] == ['"Zo\\u00eb"\n', "Zoë\n", '"Zo\\u00eb"\n']


async def test_exit_codes_tell_a_refusal_from_an_unreachable_agent(shell, uri):
    refused = await shell("call", f"{uri}/add", "a=one")
    assert (refused.code, refused.out, "/a" in refused.err) == (1, "", True)
    assert json.loads((await shell("call", f"{uri}/ad", "--json")).err)["code"] == "skill-not-found"
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        assert (await shell("call", f"agent://127.0.0.1:{held.getsockname()[1]}/sample/add")).code == 3


async def test_streams_in_and_out(shell, uri):
    broken = await shell("call", f"{uri}/count", "to=2", "fail=true")
    assert (broken.code, broken.lines) == (1, [0, 1])
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"):
        assert (await shell("call", f"{uri}/shout", stdin="é\r\n\r\n5".encode(encoding))).lines == [
            "É",
            "",
            "5",
        ]
    assert (await shell("call", f"{uri}/total", "start=10", stdin=b"1\n\n2\n")).value == 13
    assert (await shell("call", f"{uri}/shout", stdin=b"a\rb\r")).lines == ["A", "B"]
    garbled = await shell("call", f"{uri}/total", stdin=b"1\n\xe9\n")
    assert (garbled.code, "not valid UTF-8 (line 2)" in garbled.err) == (1, True)


async def test_each_fault_is_shown_once(shell, uri):
    refused = await shell("call", f"{uri}/add", "a:=[]", "b:=[]")
    assert (refused.code, refused.err.count("/a: "), refused.err.count("/b: ")) == (1, 1, 1)
    unknown = [f"unknown{number}:=1" for number in range(15)]
    many = await shell("call", f"{uri}/add", "a=1", *unknown)
    assert [many.err.count(f"/unknown{number}: ") for number in range(15)] == [1] * 15


async def test_progress_and_questions(shell, uri):
    assert (await shell("call", f"{uri}/work"))[1:] == ('"done"\n', "[1/2] half\n")
    assert (await shell("call", f"{uri}/work", "-q")).err == ""
    assert json.loads((await shell("call", f"{uri}/work", "--json")).err)["data"]["message"] == "half"
    piped = await shell("call", f"{uri}/greet".replace("agent:", "agent+https:"), stdin=b"rude\r\nformal\r\n")
    assert (piped.value, piped.err.count("Which tone? [formal/casual]")) == ("Good day", 2)
    assert (await shell("call", f"{uri}/greet", "--answer", "casual")).value == "Hi"
    for arguments, cause in [([], "input-required"), (["--answer", "rude"], "invalid-input")]:
        unanswered = await shell("call", f"{uri}/greet", *arguments)
        assert (unanswered.code, cause in unanswered.err) == (1, True)


async def test_at_a_terminal_it_draws_a_bar_prompts_streams_live_and_stops_on_ctrl_c(serve, probe):
    agent = sample_agent(probe)

    @agent.skill
    async def chat(ctx: Context):
        await ctx.progress(1, 4, "[bold]reading")
        yield await ctx.ask("Go on?", bool)
        try:
            await probe.release.wait()
        finally:
            probe.log.append("cleaned up")

    uri, screen = address_of(await serve(agent)), bytearray()
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    environment = {**os.environ, "TERM": "xterm"}
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        "call",
        f"{uri}/chat",
        cwd=ROOT,
        env=environment,
        stdin=theirs,
        stderr=theirs,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        await until(lambda: shows("Go on? [y/n]"), timeout=90)
        assert shows("25%") and shows("[bold]reading")
        os.write(ours, b"y\n")
        assert await process.stdout.readline() == b"true\n"
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 130
        await until(lambda: probe.log == ["cleaned up"])
    finally:
        if process.returncode is None:
            process.kill()
        os.close(ours)
        os.close(theirs)


async def test_a_task_s_life(shell, serve, monkeypatch):
    agent = Agent("sample", auth=lambda meta: Principal(meta["authorization"]))

    @agent.skill(task=True)
    async def order(ctx: Context) -> list[int]:
        return [await ctx.ask("How many?", int), await ctx.ask("And then?", int)]

    monkeypatch.setenv("AGENTSERVE_TOKEN", "ada")
    uri = address_of(await serve(agent))
    first = (await shell("call", uri, "--detach")).value["id"]
    left = await shell("call", uri)
    assert left.code == 1 and "may still be running" in left.err
    second = left.err.split()[1]

    assert "asks: How many?" in (await shell("tasks", "list", uri)).out
    assert [task["id"] for task in (await shell("tasks", "list", uri, "--json")).lines] == [second, first]
    assert "more than 1" in (await shell("tasks", "list", uri, "--limit", 1)).err
    none = "There are no such tasks. An operator sees everyone's with --owner '*'.\n"
    assert (await shell("tasks", "list", uri, "--status", "failed"))[1:] == ("", none)
    assert (await shell("tasks", "answer", uri, first, "many")).code == 1
    assert (await shell("tasks", "answer", uri, first, "2")).code == 0
    assert (await shell("tasks", "result", uri, first, stdin=b"3\n")).value == [2, 3]
    events = (await shell("tasks", "watch", uri, first, "--after", 1)).lines
    assert (events[0]["seq"], events[-1]["data"]) == (2, [2, 3])

    assert (await shell("tasks", "cancel", uri, second)).value["status"] == "cancelled"
    watched = await shell("tasks", "watch", uri, second)
    assert (watched.code, watched.lines[-1]["code"]) == (1, "cancelled")
    assert (await shell("tasks", "get", uri, first, "--token", "bob")).code == 1
    assert (await shell("tasks", "delete", uri, first)).code == 0
    assert "task-not-found" in (await shell("tasks", "get", uri, first)).err


async def test_signing_acts_on_the_key_that_a_server_would_use(
    shell, serve, sample, make_client, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGENTSERVE_SIGNING_KEY", str(tmp_path / "own.pem"))
    thumbprint = (await shell("signing", "rotate")).out.strip()
    assert [key["kid"] for key in (await shell("signing", "show")).value["keys"]] == [thumbprint]
    server = await serve(sample, no_grpc=True)
    assert (await (await make_client(server, trusted_keys=thumbprint)).resolve(address_of(server))).signed
