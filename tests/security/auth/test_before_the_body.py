"""Credentials in headers are checked before a large body is read."""

import asyncio
import json
import urllib.error
import urllib.request

import pytest

from agentserve import Agent, APIKeys, Principal
from agentserve.security.auth.api_keys import digest
from tests.support.a2a_calls import data, message
from tests.support.fixtures.registry import ANN, READER, record
from tests.support.mcp_clients import NEW, request
from tests.support.uploads import begin

TEXT = "x" * 400_000
KEY = {"x-api-key": "secret"}
_ENVELOPE = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientCapabilities": {}}
_MESSAGE = {"message": message("size", data(text=TEXT))}
# The path, the body and any headers that it needs.
CALLS = {
    "skill": ("/sample/size", {"text": TEXT}, {}),
    "versioned": ("/sample/v1/size", {"text": TEXT}, {}),
    "form": ("/sample/size", b"text=" + TEXT.encode(), {"content-type": "application/x-www-form-urlencoded"}),
    "draft-01": ("/sample/agent.json/size", {"text": TEXT}, {}),
    "invoke": ("/agents/sample/invoke", {"operation": "size", "text": TEXT}, {}),
    "batch": ("/agents/sample/invoke?operation=size", [{"text": TEXT}, {"text": ""}], {}),
    "mcp": (
        "/mcp",
        request("tools/call", {"name": "size", "arguments": {"text": TEXT}, "_meta": _ENVELOPE}),
        {"mcp-protocol-version": NEW, "mcp-method": "tools/call", "mcp-name": "size"},
    ),
    "a2a": ("/a2a/sample", request("SendMessage", _MESSAGE), {}),
    "a2a-rest": ("/a2a/sample/message:send", _MESSAGE, {}),
}
OPERATIONS = {
    "answer": (f"/tasks/{'a' * 32}/answer", {"question": "q1", "data": TEXT}, {}),
    "by-name": ("/-/ops/task.list", {"skill": TEXT}, {}),
}


async def size(text: str) -> int:
    return len(text)


@pytest.fixture
def start(serve, extend, stack):
    """Serves `size`, and gives a function that begins an upload. Its `seen` has each recorded status."""

    async def started(agents=None, **options):
        seen = []

        def observe(call, event):
            seen.append(event.problem.status if event.problem else 200)

        extend(lambda runtime: runtime.dispatcher.observers.append(observe))
        agents = agents or Agent("sample", version="1.0.0", skills=[size])
        server = await serve(agents, **{"no_tls": True, "mcp": True, "a2a": True} | options)

        def upload(path, body, *headers, **framing):
            fields = {name: text for some in headers for name, text in some.items()}
            return begin(stack, server.addresses.http, path, body, fields, ca=server.ca, **framing)

        upload.seen, upload.address = seen, server.addresses.http
        return upload

    return started


async def test_uploads_without_a_key_are_refused_before_they_end(start, store_url, tmp_path):
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"keys": [{"subject": "ann", "sha256": digest("secret")}]}))
    upload = await start(api_keys=keys, store=store_url)
    body = json.dumps({"text": "x" * 15_000_000}).encode()
    strangers = []
    for _ in range(30):
        strangers.append((await upload("/sample/size", body)).send(-1))
        await strangers[-1].writer.drain()
    assert [await stranger.reply() for stranger in strangers] == [401] * 30
    known = (await upload("/sample/size", body, KEY)).send()
    assert (await known.reply(), known.body) == (200, 15_000_000)
    assert upload.seen == [401] * 30 + [200]


async def test_every_route_refuses_a_stranger_once_and_asks_for_no_body(start):
    upload = await start(auth=APIKeys({"secret": "ann"}))
    for name, call in (CALLS | OPERATIONS).items():
        for headers, chunked in (
            ({}, False),
            ({"x-api-key": "wrong"}, True),
            ({"expect": "100-continue"}, False),
        ):
            upload.seen.clear()
            sent = await upload(*call, headers, chunked=chunked)
            assert (name, await sent.reply(), upload.seen) == (name, 401, [401])
            assert sent.headers["www-authenticate"].startswith("Bearer")
            assert ("expect" in headers) == (sent.headers.get("connection") == "close")


async def test_an_authenticator_runs_once_for_an_upload(start):
    asked = []

    async def by_key(meta):
        asked.append(meta["x-api-key"])
        return Principal("ann")

    upload = await start(auth=by_key)
    for name, call in (CALLS | OPERATIONS).items():
        sent = await upload(*call, {"x-api-key": name, "expect": "100-continue"})
        assert await sent.reply() == 100
        assert (name, await sent.send().reply()) == (name, 404 if name == "answer" else 200)
        assert name not in CALLS or "400000" in json.dumps(sent.body)
    assert asked == [*CALLS, *OPERATIONS]


async def test_an_upload_spends_a_single_use_token_once(start, issuer):
    upload = await start(jwt_single_use=True, **issuer.settings)
    for name, call in CALLS.items():
        token = issuer.meta(jti=name)
        assert (name, await (await upload(*call, token)).send().reply()) == (name, 200)
        assert (name, await (await upload(*call, token)).reply()) == (name, 401)


async def test_a_refused_upload_is_one_failed_login(start):
    upload = await start(auth=APIKeys({"secret": "ann"}), login_rate_limit="3/hour")
    calls = [CALLS[name] for name in ("skill", "mcp", "a2a", "skill")]
    statuses = [await (await upload(*call, {"x-api-key": "guess"})).reply() for call in calls]
    assert statuses == [401, 401, 401, 429]


async def test_a_body_may_still_choose_a_public_skill_but_no_other(start):
    agent = Agent("sample", version="1.0.0", auth=APIKeys({"secret": "ann"}))
    agent.skill(public=True)(size)
    agent.skill(id="guarded")(size)
    upload = await start(agent)
    for name, call in CALLS.items():
        assert (name, await (await upload(*call)).send().reply()) == (name, 200)
    guarded = {"message": message("guarded", data(text=TEXT))}
    assert await (await upload("/a2a/sample/message:send", guarded)).send().reply() == 401


async def test_a_key_for_the_tool_in_the_header_is_none_for_the_tool_in_the_body(start):
    agent = Agent("sample")
    agent.skill(id="mine", auth=APIKeys({"secret": "ann"}))(size)
    agent.skill(auth=APIKeys({"other": "bob"}))(size)
    upload = await start(agent)
    path, body, headers = CALLS["mcp"]
    assert await (await upload(path, body, headers, KEY, {"mcp-name": "mine"})).send().reply() in (400, 401)


async def test_an_authenticator_that_fails_or_hangs_ends_the_upload(start, caplog):
    async def broken(meta):
        await asyncio.Future() if "x-hang" in meta else 1 / 0

    upload = await start(auth=broken, timeout=0.1)
    for name in ("skill", "mcp"):
        assert await (await upload(*CALLS[name])).reply() == 500
        assert await (await upload(*CALLS[name], {"x-hang": "1"})).reply() == 504
    assert upload.seen == [500, 504] * 2 and caplog.text.count("ZeroDivisionError") == 2


async def test_the_registry_checks_a_publisher_first(registry, stack):
    address = str((await registry(keys=True)).base_url)
    body = json.dumps(record()).encode() + b" " * 400_000
    for method, path in (("POST", "/agents"), ("PUT", "/agents/translator"), ("POST", "/-/ops/agents.put")):
        assert await (await begin(stack, address, path, body, method=method)).reply() == 401
        assert await (await begin(stack, address, path, body, READER, method=method)).reply() == 403
    assert await (await begin(stack, address, "/agents", body, ANN)).send().reply() == 201
    assert await (await begin(stack, address, "/agents/translator/invoke", body)).reply() == 401


async def test_a_caller_that_reads_only_after_sending_gets_its_refusal(start):
    upload = await start(auth=APIKeys({"secret": "ann"}))

    def post():  # with `Connection: close`
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError) as refusal:
            opener.open(f"{upload.address}/sample/size", b" " * 15_000_000, timeout=30)
        with refusal.value:
            return refusal.value.status

    assert await asyncio.to_thread(post) == 401


@pytest.mark.parametrize("no_tls", [True, False])
async def test_a_refused_body_is_discarded_and_its_connection_goes_on(start, no_tls):
    upload = await start(auth=APIKeys({"secret": "ann"}), no_tls=no_tls)
    sent = await upload(*CALLS["skill"])
    assert await sent.reply() == 401
    sent.send().writer.write(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
    assert await sent.reply() == 200
    closing = await upload(*CALLS["skill"], {"connection": "close"})
    assert await closing.reply() == 401
    assert await asyncio.wait_for(closing.send().reader.read(), 30) == b""
