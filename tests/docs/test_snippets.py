"""The manual's examples that need something which their page does not set up."""

import json
import runpy
from contextlib import aclosing
from pathlib import Path

import pytest
from fastapi.testclient import TestClient as AsgiClient

from agentserve import Agent, APIKeys, Client, Context, Principal, Problem, Server
from tests.support.fixtures.webhooks import SECRET
from tests.support.manual import defined, examples
from tests.support.processes import ROOT

LOOPBACK = ["127.0.0.0/8"]


def test_a_server_mounted_in_fastapi(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [code] = examples("serving.md", __file__)
    with AsgiClient(defined(code).app) as http:
        assert http.post("/agents/status/ping").json() == "pong"


async def test_a_skill_calls_for_its_caller_and_a_task_as_itself(serve, issuer):
    async def polish(text: str, ctx: Context) -> str:
        return f"{text} for {ctx.principal.subject}"

    editor = await serve(Agent("editor", skills=[polish]), **issuer.settings)
    issuer.grant = lambda form: (
        200,
        {"access_token": issuer.token(sub="alice" if "subject_token" in form else "library")},
    )
    _, code = examples("security.md", __file__)
    code = code.replace("https://auth.example.com", issuer.url)
    example = defined(code.replace("agent://example.com", f"agent+{editor.addresses.http}"))
    await serve(Agent("library", skills=[example]), ca=editor.ca, allow_networks=LOOPBACK, **issuer.settings)
    async with Client(token=issuer.token()) as client:
        assert await client.call("agent+unix://library/polish", {"text": "Tea"}) == "Tea for alice"
        task = await client.submit("agent+unix://library/polish", {"text": "Tea"})
        assert await task.result() == "Tea for library"


@pytest.mark.slow
async def test_a_browser_s_socket_carries_its_token(serve, node, monkeypatch):
    async def me(ctx: Context) -> str:
        return ctx.principal.subject

    monkeypatch.setenv("NODE_OPTIONS", "--experimental-websocket")
    server = await serve(Agent("desk", skills=[me], auth=APIKeys({"key": "ada"})), no_tls=True)
    code, _ = examples("security.md", __file__)
    script = f"""
        const token = "key";
        {code.replace("wss://example.com", server.addresses.websocket)}
        socket.onopen = () => socket.send('{{"id": 1}}');
        socket.onmessage = ({{ data }}) => {{ console.log(data.trim()); process.exit(); }};
    """
    assert (await node(script))["data"] == "ada"


async def test_a_manager_approves_all(serve):
    keys = APIKeys({"ann": "ann", "meg": Principal("meg", ["refunds:approve"])})
    await serve(runpy.run_path(str(ROOT / "examples/refunds.py"))["shop"], auth=keys)
    [code] = examples("client.md", __file__)
    async with Client(api_key="ann") as ann, Client(api_key="meg") as meg:
        task = await ann.submit("agent+unix://shop/refund", {"order": "fraud-1"})
        async with aclosing(task.watch()) as updates:
            while (await anext(updates)).kind != "ask":
                pass
        await defined(code).approve_all(meg, "agent+unix://shop")
        assert await task.result() == "Declined: an audit failed"  # which follows the approval


@pytest.mark.slow
async def test_a_task_moves_to_another_store(reader, postgres_store_url):
    review = "agent+unix://books/review"
    books = runpy.run_path("examples/books.py")["agent"]
    async with Server(books, port=0, no_grpc=True), Client() as client:
        task = await client.submit(review, {"title": "Emma"})
    reader.stand_ins["postgresql://USER:PASSWORD@HOST/DATABASE"] = postgres_store_url
    for command in examples("moving.md", __file__)[0].splitlines():
        assert (await reader.run(command))[0] == 0
    async with Client() as client:
        assert await client.task(review, task.id).result(on_ask=lambda _: "casual") == "Emma is great."


async def test_a_webhook_is_sent_and_verified(reader, receiver, monkeypatch, capsys):
    for name in ("AGENTSERVE_WEBHOOK_SECRET", "WEBHOOK_SECRET"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("AGENTSERVE_ALLOW_NETWORKS", "127.0.0.1/32")
    reader.stand_ins["https://hooks.example.com"] = receiver.origin
    commands, code = examples("webhooks.md", __file__)
    serve, call = commands.splitlines()
    await reader.run(serve.removesuffix(" &"))
    task = json.loads((await reader.run(call))[1])["id"]
    await reader.run(f"agentserve tasks result agent+unix://books {task} --answer casual")
    await receiver.all()
    for post in receiver.posts:
        defined(code).receive(post.body, post.headers)
    assert capsys.readouterr().out == f"{task} Emma is great.\n"


async def test_consent_is_asked_of_the_user(serve, monkeypatch):
    await serve(Agent("hello", skills=[runpy.run_path(str(ROOT / "examples/hello.py"))["hello"]]))
    [code] = examples("resolving.md", __file__)
    replies = iter("ny")
    monkeypatch.setattr("builtins.input", lambda prompt: next(replies))
    async with Client(consent=defined(code).consent) as client:
        with pytest.raises(Problem, match="consent-refused"):
            await client.call("agent+local://hello/hello", {"name": "Ada"})
        assert await client.call("agent+local://hello/hello", {"name": "Ada"}) == "Hello, Ada!"


@pytest.mark.slow
async def test_a_generated_typescript_client(reader, node):
    await reader.run("agentserve run examples/books.py --no-tls")
    generate, code = examples("openapi.md", __file__)
    Path("client.ts").write_text(code.replace("8443", reader.stand_ins["8443"]))
    Path("package.json").write_text('{"type": "module"}')
    for command in generate, "npx tsc client.ts --strict --skipLibCheck --module nodenext --target es2022":
        status, printed = await reader.run(command.strip())
        assert status == 0, printed
    assert (
        await node("await import(`${process.cwd()}/client.js`);") == [[{"title": "Emma", "year": 1815}]] * 2
    )
