"""No secret is left anywhere by a real server that logs all it can."""

import asyncio

import pytest

from agentserve.security.auth.api_keys import new_key
from agentserve.tasks.webhooks.keys import new_secret
from tests.support import wires
from tests.support.waiting import until
from tests.support.wires.http import http_client

APP = """
import os
from agentserve import Agent, APIKeys, JWT, Context
auth = [APIKeys({os.environ["KEY"]: "ann"}), JWT(issuer=os.environ["ISSUER"], audience="agents")]
agent = Agent("sample", auth=auth)

@agent.skill
async def who(ctx: Context) -> str:
    return ctx.principal.subject

@agent.skill
async def crash(ctx: Context) -> str:
    raise RuntimeError("crashed")
"""


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_no_secret_reaches_a_log_a_store_or_a_document(
    run, issuer, stack, start_redis, tmp_path, store
):
    async def receive(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 500 No\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
        writer.close()

    receiver = await stack.enter_async_context(await asyncio.start_server(receive, "127.0.0.1", 0))
    origin = f"http://127.0.0.1:{receiver.sockets[0].getsockname()[1]}"
    key, wrong, token, expired, signing = (
        new_key(),
        new_key(),
        issuer.token(),
        issuer.token(exp=1),
        new_secret(),
    )
    flags = ["--log-level", "debug", "--audit", "--rate-limit", "999/minute", "--mqtt", "local"]
    flags += ["--webhook-origins", origin, "--allow-networks", "127.0.0.1/32", "--webhook-secret", signing]
    folders = [tmp_path / ".agentserve"]
    if store == "redis":
        redis = start_redis()
        with redis.client() as client:
            client.execute_command("ACL", "SETUSER", "ann", "on", ">store-password", "~*", "&*", "+@all")
        flags += ["--store", redis.url.replace("//", "//ann:store-password@")]
        folders.append(redis.folder)
    (tmp_path / "app.py").write_text(APP)
    server = await asyncio.to_thread(run("app", *flags, env={"KEY": key, "ISSUER": issuer.url}).ready)
    shown = []
    credentials = [{"x-api-key": one} for one in (key, wrong)]
    credentials += [{"authorization": f"Bearer {one}"} for one in (token, expired)]
    as_task = {"prefer": "respond-async, wait=20", "webhook": f"{origin}/hook-path?hook-query"}
    for name in ("http", "websocket", "grpc", "mqtt", "unix"):
        wire = wires.wire_class(name)(server)
        await wire.connect()
        for skill, meta in ((skill, meta) for skill in ("who", "crash") for meta in credentials):
            for extra in ({"idempotency-key": name}, as_task):
                shown.append(await wire.call(skill, meta=meta | extra))
        await wire.disconnect()
    assert {frame.get("status") or frame["data"] for frame in shown} == {"ann", "alice", 401, 500}
    async with http_client(server) as web:
        for path in (
            "/sample/agent.json",
            "/sample/openapi.json",
            "/.well-known/agents.json",
            "/metrics",
            "/tasks",
        ):
            shown.append((await web.get(path, headers={"x-api-key": key})).text)
    await until(lambda: "A webhook for event" in server.stderr)
    assert await asyncio.to_thread(server.stop) == 0
    kept = b"".join(path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())
    assert b"alice" in kept and "DEBUG" in server.stderr
    secrets = [
        key,
        wrong,
        token.rpartition(".")[2],
        expired.rpartition(".")[2],
        signing[6:],
        "store-password",
    ]
    for secret in secrets:
        assert secret.encode() not in kept and secret not in str(shown)
    logged = [
        line
        for line in server.stderr.splitlines()
        for secret in [*secrets, "hook-path", "hook-query"]
        if secret in line
    ]
    assert logged == []
