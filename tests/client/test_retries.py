"""Only what is idempotent or provably unsent is tried again, and credentials stay with their origin."""

import asyncio
import contextlib
import socket
from datetime import timedelta
from urllib.parse import urlsplit

import pytest

from agentserve import Agent, Context, Principal, Problem, TokenSource, Unreachable, skill
from agentserve.client.net.guard import LOOPBACK, Guard
from agentserve.testing import TestClient
from tests.support.fixtures.client import Cords, address_of
from tests.support.sample import sample_agent
from tests.support.waiting import until

BUSY = (503, {"retry-after": "0"}, {"title": "Busy"})
DONE = (200, {}, "done")


@pytest.fixture
def dead_port():
    """Bound, so that nothing else takes it, but not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


async def test_an_idempotent_call_is_retried_under_one_key(scripted, make_client):
    agent, client = await scripted(), await make_client()
    agent.skill["idempotent"] = True
    agent.replies = [None, (429, {"retry-after": "0.5"}, b"slow down"), DONE]
    assert await client.call(agent.uri) == "done"
    assert len({call["idempotency-key"] for call in agent.calls}) == 1
    assert agent.calls[2]["at"] - agent.calls[1]["at"] >= 0.49
    assert agent.calls[0]["accept"] == "application/json"


@pytest.mark.parametrize(("reply", "code"), [(None, "unreachable"), (BUSY, "unavailable")])
async def test_another_call_is_sent_once_unless_it_has_a_key(scripted, make_client, reply, code):
    agent, client = await scripted(), await make_client()
    agent.replies = [reply, reply, DONE]
    with pytest.raises(Problem, match=code):
        await client.call(agent.uri)
    assert len(agent.calls) == 1 and "idempotency-key" not in agent.calls[0]
    assert await client.call(agent.uri, idempotency_key="order-7") == "done"


@pytest.mark.parametrize(
    ("reply", "options", "tries"),
    [
        (BUSY, {"retries": 1}, 2),
        (BUSY, {"retries": 0}, 1),
        ((503, {"retry-after": "Fri, 31 Dec 2100 00:00:00 GMT"}, b""), {}, 1),
        ((503, {"retry-after": "9"}, b""), {"timeout": 8}, 1),
        ((500, {}, b"<html>oops"), {}, 1),
        ((200, {}, b"<html>log in"), {}, 1),
        ((307, {"location": "/elsewhere"}, b""), {}, 1),
    ],
)
async def test_retries_stop_where_they_are_of_no_use(scripted, make_client, reply, options, tries):
    agent, client = await scripted(), await make_client()
    agent.skill["idempotent"], agent.replies = True, [reply] * 5
    with pytest.raises(Problem) as raised:
        await client.call(agent.uri, **options)
    assert (len(agent.calls), raised.value.status) == (tries, reply[0] if reply[0] >= 400 else 502)


async def test_a_stream_that_breaks_off_is_an_error_and_is_not_repeated(scripted, make_client):
    agent, client = await scripted(), await make_client()
    agent.skill["idempotent"] = True
    agent.replies = [
        (200, {"content-type": "application/x-ndjson"}, b'{"event":"new"}\r\n{"event":"chunk","data":1}')
    ]
    chunks = client.stream(agent.uri)
    assert await anext(chunks) == 1
    with pytest.raises(Problem, match="before its last event"):
        await anext(chunks)
    assert len(agent.calls) == 1


async def test_another_server_s_202_is_polled_at_its_own_origin_only(scripted, make_client):
    agent, elsewhere, client = await scripted(), await scripted(), await make_client(token="secret")
    agent.replies = [
        (202, {"location": "/jobs/1", "retry-after": "0"}, b""),
        (202, {"retry-after": "0"}, {}),
        DONE,
    ]
    assert await client.call(agent.uri) == "done"
    assert [call["line"] for call in agent.calls] == ["POST /other/work", "GET /jobs/1", "GET /jobs/1"]
    agent.replies = [(202, {"location": f"{elsewhere.url}/jobs/1"}, b"")]
    with pytest.raises(Problem, match="elsewhere"):
        await client.call(agent.uri)
    assert elsewhere.calls == []


async def test_an_unsent_call_falls_back_to_the_next_transport(serve, make_client, sample, dead_port):
    server = await serve(sample)
    descriptor = dict((await (await make_client(server)).resolve(address_of(server))).descriptor)
    dead = {"https": f"https://127.0.0.1:{dead_port}/sample", "wss": f"wss://127.0.0.1:{dead_port}/sample"}
    descriptor["transport"] = dead | {"grpc": server.addresses.grpc}
    client = await make_client(server, static={"agent://named": descriptor})
    assert (await client.call("agent://named/facts"))["transport"] == "grpc"
    with pytest.raises(Problem, match="Cannot connect") as raised:
        await client.call("agent+wss://named/facts", retries=1)
    assert not raised.value.sent


@pytest.mark.parametrize("binding", ["https", "wss", "mqtt"])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_lost_connection_repeats_only_idempotent_work(client_to, cords, idempotent):
    runs, agent = [], Agent("sample")

    @agent.skill(read_only=idempotent)
    async def charge() -> int:
        runs.append(None)
        if len(runs) == 1:
            cords.cut()
            await asyncio.Event().wait()
        return len(runs)

    client, uri = await client_to(agent, _guard=cords.guard)
    if not idempotent:
        with pytest.raises(Problem, match="may have run") as raised:
            await client.call(uri)
        assert (raised.value.sent, len(runs)) == (True, 1)
    assert await client.call(uri) == 2


async def test_an_agent_that_has_gone_is_provably_not_called(client_to, sample):
    client, uri = await client_to(sample, retries=0)
    assert await client.call(f"{uri}/add", {"a": 1}) == 1
    await client.server.__aexit__(None, None, None)

    async def unsent():
        with pytest.raises(Problem) as raised:
            await client.call(f"{uri}/add", {"a": 1}, timeout=10)
        # After a lost connection the URI is resolved again, and it is that which fails.
        gone = raised.value.code in ("unreachable", "agent-not-found", "fetch-failed")
        return gone and not raised.value.extensions.get("sent")

    assert await unsent() or await unsent()  # the first may have met a connection that was just closing


async def test_credentials_go_only_to_their_origin(scripted, make_client):
    front, back = await scripted(), await scripted()
    front.transport = {"https": f"{back.url}/other"}
    back.replies = [(401, {}, {"title": "No"}), DONE, DONE]
    secrets = {"token": "secret", "api_key": "key", "meta": {"Cookie": "a=b", "note": "open"}}
    with pytest.raises(Problem, match=f"not sent.*{back.url}"):
        await (await make_client(**secrets)).call(front.uri)
    assert back.calls[0].keys().isdisjoint({"authorization", "x-api-key", "cookie"})
    assert back.calls[0]["note"] == "open"
    await (await make_client(token={front.url: "front", back.url: lambda: "back\n"})).call(front.uri)
    await (await make_client(token={front.url: "front"})).call(back.uri)
    assert [call.get("authorization") for call in back.calls[1:]] == ["Bearer back", None]


async def test_each_call_on_a_shared_connection_has_its_own_identity(client_to, probe):
    def by_token(meta):
        return Principal(meta["authorization"].removeprefix("Bearer ")) if "authorization" in meta else None

    async def fetched():
        return "bob"

    client, uri = await client_to(sample_agent(probe, auth=by_token), token="ada")
    facts = await asyncio.gather(client.call(f"{uri}/facts"), client.call(f"{uri}/facts", token=fetched))
    assert [fact["subject"] for fact in facts] == ["ada", "bob"]
    assert await client.call(f"{uri}/total", inputs=range(100)) == 4950  # follow-ups prove it too
    with pytest.raises(Problem, match="401"):
        await client.call(f"{uri}/facts", token=None)


async def test_no_log_shows_a_token(client_to, sample, caplog):
    client, uri = await client_to(sample, token="hunter2")
    with caplog.at_level("DEBUG"):
        assert await client.call(f"{uri}/add", {"a": 1}) == 1
    assert not [
        record for record in caplog.records if "client" in record.name and " TEXT " in record.getMessage()
    ]
    assert "hunter2" not in caplog.text


async def test_a_refused_token_is_renewed_once(scripted, make_client):
    class FromIssuer(TokenSource):
        async def token(self, http, parent):
            return (await http("POST", f"{issuer.url}/token", {}, b"grant"))[1].decode()

        def forget(self, token):
            return True

    agent, issuer, client = await scripted(), await scripted(), await make_client(token=FromIssuer())
    refusal = (401, {}, {"title": "No", "code": "unauthenticated"})
    issuer.replies = [(200, {}, b"t%d" % number) for number in range(4)]
    agent.replies = [refusal, DONE, refusal, refusal]
    assert await client.call(agent.uri) == "done"
    with pytest.raises(Problem, match="401"):
        await client.call(agent.uri)
    assert [call["authorization"] for call in agent.calls] == [f"Bearer t{number}" for number in range(4)]


@pytest.mark.parametrize("binding", ["https"])
async def test_the_timeout_also_bounds_a_callback(client_to, sample):
    client, uri = await client_to(sample)
    with pytest.raises(Problem, match=r"timeout of 0\.5 s"):
        await client.call(
            f"{uri}/greet", on_ask=lambda question: asyncio.Event().wait(), timeout=timedelta(seconds=0.5)
        )
    await until(lambda: client.server.runtime.dispatcher.in_flight == 0)


async def test_a_deferred_call_is_never_sent_again_when_its_poll_fails(scripted, make_client):
    agent, refusing = await scripted(), []

    async def connect(address, port):
        if len(agent.calls) == 1 and not refusing:
            refusing.append(port)
            raise ConnectionRefusedError
        return await cords.connect(address, port)

    with contextlib.closing(Cords()) as cords:
        client = await make_client(_guard=Guard(LOOPBACK, connect=connect))
        deferred = (202, {"location": "/jobs/1", "retry-after": "0"}, b"")
        agent.replies = [deferred, None, BUSY, DONE]
        assert await client.call(agent.uri) == "done"
        assert [call["line"] for call in agent.calls] == ["POST /other/work", *["GET /jobs/1"] * 3]
        agent.calls.clear()
        agent.replies = [deferred, *[None] * 9]
        with pytest.raises(Problem, match="/jobs/1") as raised:
            await client.call(agent.uri, retries=1)
    assert raised.value.sent and [call["line"] for call in agent.calls].count("POST /other/work") == 1


async def test_a_submit_is_repeated_only_where_its_key_is_honoured(scripted, make_client):
    agent, client = await scripted(), await make_client()
    agent.replies = [None, None]
    with pytest.raises(Problem, match="may have run"):
        await client.submit(agent.uri)
    assert len(agent.calls) == 1


@pytest.mark.parametrize("binding", ["wss"])
async def test_a_submit_whose_answer_is_lost_makes_one_task(client_to, cords):
    runs, agent = [], Agent("sample")

    @agent.skill
    async def charge() -> int:
        runs.append(None)
        return len(runs)

    client, uri = await client_to(agent, _guard=cords.guard)
    observers = client.server.runtime.dispatcher.observers

    def cut_once(call, event):
        if event.kind == "accepted":
            observers.remove(cut_once)
            cords.cut()

    observers.append(cut_once)
    assert await (await client.submit(uri)).result() == 1
    assert cut_once not in observers and len(runs) == 1


async def test_a_refusal_that_started_nothing_is_retried_for_any_call(scripted, make_client):
    agent, client = await scripted(), await make_client()
    refusal = (429, {"retry-after": "0"}, {"title": "Later", "started": False})
    agent.replies = [refusal, DONE, refusal]
    assert await client.call(agent.uri) == "done"
    with pytest.raises(Problem, match="429") as raised:
        await client.call(agent.uri, retries=0)
    # A skill that lets this problem through has itself started, so its own caller must not be told otherwise.
    assert "started" not in raised.value.to_dict()


async def test_an_agent_that_takes_only_get_is_called_so(scripted, make_client):
    agent, client = await scripted(), await make_client()
    agent.replies = [(405, {"allow": "GET, HEAD"}, b""), DONE, (405, {"allow": "PUT"}, b"")]
    assert await client.call(f"{agent.uri}?message=a%26b") == "done"
    with pytest.raises(Problem, match="405"):
        await client.call(agent.uri)
    assert [call["line"] for call in agent.calls] == [
        "POST /other/work",
        "GET /other/work?message=a%26b",
        "POST /other/work",
    ]


async def test_a_broker_s_credentials_do_not_follow_a_websocket_elsewhere(scripted, make_client, dead_port):
    front, back = await scripted(), await scripted()
    front.transport = {
        "https": f"{back.url}/other",
        "wss": f"{back.url}/other".replace("http", "ws"),
        "mqtt": f"mqtt://127.0.0.1:{dead_port}/agents/other/invoke",
    }
    back.replies = [(404, {}, b"")]
    client = await make_client(
        token="secret", retries=0, static={"agent://named": f"{front.url}/other/agent.json"}
    )
    with pytest.raises(Problem, match="Cannot connect"):
        await client.call("agent://named/work", on_ask=str)
    assert back.calls == []


@pytest.mark.parametrize("binding", ["https", "wss", "grpc", "unix"])
async def test_a_server_that_restarts_under_pooled_connections_is_found_again(
    client_to, serve, binding_settings
):
    runs, agent = [], Agent("sample")

    @agent.skill
    async def charge() -> int:
        runs.append(None)
        return len(runs)

    client, uri = await client_to(agent)
    assert await client.call(uri) == 1
    port = urlsplit(client.server.addresses.http).port
    await client.server.__aexit__(None, None, None)
    await serve(agent, port=port, **binding_settings)
    assert await client.call(uri) == 2


@pytest.mark.parametrize("binding", ["https", "grpc"])
async def test_our_rate_limit_is_waited_out_but_a_skill_s_own_429_is_not(client_to):
    runs, agent = [], Agent("sample")

    @agent.skill(rate_limit="1/second")
    async def charge() -> int:
        runs.append("charge")
        return len(runs)

    @agent.skill
    async def half_done() -> None:
        runs.append("half_done")
        raise Problem(429, "Later.", retry_after=0)

    client, uri = await client_to(agent)
    assert [await client.call(f"{uri}/charge") for _ in range(2)] == [1, 2]
    with pytest.raises(Problem, match="Later"):
        await client.call(f"{uri}/half_done")
    assert runs == ["charge", "charge", "half_done"]


@pytest.mark.parametrize("binding", ["https"])
async def test_a_key_does_not_rerun_a_skill_that_worked_and_then_failed(client_to):
    runs, agent = [], Agent("sample")

    @agent.skill
    async def charge() -> None:
        runs.append(None)
        raise Problem(503, "Charged, but no receipt.")

    client, uri = await client_to(agent)
    with pytest.raises(Problem, match="no receipt"):
        await client.call(uri, idempotency_key="order-7", retries=1)
    assert len(runs) == 1


async def test_a_grpc_agent_that_goes_without_a_word_is_noticed(serve, make_client, sample, probe, stack):
    server, cut = await serve(sample, no_tls=True), asyncio.Event()

    async def carry(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if not cut.is_set():
                    writer.write(data)

    async def relay(reader, writer):
        back, onward = await asyncio.open_connection("127.0.0.1", urlsplit(server.addresses.grpc).port)
        await asyncio.gather(carry(reader, onward), carry(back, writer))

    proxy = await asyncio.start_server(relay, "127.0.0.1", 0)
    stack.callback(proxy.close)
    transport = {"grpc": f"grpc://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"}
    descriptor = {"name": "sample", "version": "1.0.0", "skills": [], "transport": transport}
    client = await make_client(static={"agent://named": descriptor}, retries=0, timeout=20)
    client._network._dialling.ping_interval = client._network._dialling.ping_timeout = 1
    call = asyncio.create_task(client.call("agent://named/wait"))
    await until(lambda: probe.log)
    cut.set()
    with pytest.raises(Unreachable, match="may have run"):
        await call


def test_a_calls_timeout_and_a_skills_may_be_a_timedelta():
    @skill(timeout=timedelta(hours=2))
    async def hours_left(ctx: Context) -> int:
        return round(ctx.remaining / 3600)

    with TestClient(Agent("a", skills=[hours_left])) as client:
        assert [client.call("hours_left"), client.call("hours_left", timeout=timedelta(hours=1))] == [2, 1]
        with pytest.raises(ValueError, match="timeout is a positive"):
            client.call("hours_left", timeout=timedelta(0))
