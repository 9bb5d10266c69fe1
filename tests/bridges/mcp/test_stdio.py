"""`agentserve mcp`, line by line."""

import json
import os
import subprocess

import pytest

from tests.support.mcp_clients import FORMS, NEW, OLD, TASKS, request
from tests.support.processes import COMMAND, ROOT

NOISY = """
import asyncio, atexit, os, subprocess, sys
from agentserve import Agent, Context, Principal

print("noise at import")
atexit.register(print, "noise at exit")
agent = Agent("noisy", auth=lambda given: Principal("ann") if given.bearer == "secret" else None)

@agent.skill
def shout() -> str:
    print("noise by print")
    print("noise by the first stdout", file=sys.__stdout__, flush=True)
    os.write(1, b"noise by descriptor")
    subprocess.run("echo noise by child; cat", shell=True)
    return "a\\u2028b"

@agent.skill
async def ask(ctx: Context) -> str:
    return await ctx.ask("Well?")

@agent.skill
async def hang() -> None:
    await asyncio.Event().wait()
"""
HELLO = request(
    "initialize",
    {"protocolVersion": OLD, "capabilities": FORMS, "clientInfo": {"name": "t", "version": "1"}},
    0,
)


def converse(tmp_path, lines, *flags, target="noisy"):
    (tmp_path / "noisy.py").write_text(NOISY)
    text = "\ufeff" + "\r\n\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [*COMMAND, "mcp", target, *flags]
    return subprocess.run(command, input=text, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")


def test_nothing_but_messages_reaches_the_output(tmp_path):
    calls = [request("tools/call", {"name": name}, name) for name in ("shout", "ask")]
    lines = [request("tools/list", {}, "early"), HELLO, "{", "x" * 3000, *calls]
    done = converse(tmp_path, lines, "--token", "secret", "--max-message", "2000")
    assert done.returncode == 0, done.stderr
    messages = [json.loads(line) for line in done.stdout.splitlines()]
    by_id = {message.get("id"): message for message in messages}
    assert by_id["shout"]["result"]["structuredContent"] == {"result": "a\u2028b"}
    assert "input-required" in by_id["ask"]["result"]["content"][0]["text"]  # the input ended first
    assert [message["error"]["code"] for message in messages if "error" in message] == [
        -32600,
        -32700,
        -32600,
    ]
    assert done.stderr.count("noise") == 6


def test_a_cancel_passes_a_client_that_is_at_its_limit(tmp_path):
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEW,
        "io.modelcontextprotocol/clientCapabilities": TASKS,
    }
    lines = [
        *(request("tools/call", {"name": "hang", "_meta": meta}, name) for name in ("held", "refused")),
        request("tasks/cancel", {"taskId": "absent", "_meta": meta}, "cancel"),
    ]
    done = converse(tmp_path, lines, "--token", "secret", "--max-connection-calls", "1", "--grace", "3")
    errors = {message["id"]: message.get("error") for message in map(json.loads, done.stdout.splitlines())}
    assert "max_connection_calls" in errors["refused"]["message"]
    assert errors["cancel"]["data"]["code"] == "task-not-found"


@pytest.mark.slow
def test_access_rules_hold(tmp_path):
    done = converse(tmp_path, [HELLO, request("tools/list"), request("tools/call", {"name": "shout"}, 2)])
    results = {message["id"]: message["result"] for message in map(json.loads, done.stdout.splitlines())}
    assert results[1] == {"tools": []}
    assert results[2]["_meta"]["agentserve/problem"]["status"] == 401


@pytest.mark.slow
def test_an_unknown_agent_stops_start_up(tmp_path):
    done = converse(tmp_path, [], "--agent", "nosy")
    assert (done.returncode, done.stdout) == (1, "") and "Did you mean 'noisy'" in done.stderr


@pytest.mark.slow
def test_the_user_who_started_it_can_be_the_caller(tmp_path):
    (tmp_path / "settings.env").write_text("AGENTSERVE_UNIX_AUTH=true\n")
    lines = [HELLO, request("tools/call", {"name": "facts"})]
    done = converse(tmp_path, lines, "--env-file", "settings.env", target="tests.bridges.mcp.app:make_agent")
    assert (
        json.loads(done.stdout.splitlines()[-1])["result"]["structuredContent"]["who"] == f"uid:{os.getuid()}"
    )
