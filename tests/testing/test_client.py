"""TestClient, and the blocking client."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest

from agentserve import Agent, Context, Depends, Principal, Problem, SetupError, SyncClient, skill
from agentserve.client.net.guard import LOOPBACK
from agentserve.testing import TestClient
from tests.support.fixtures.client import address_of
from tests.support.sample import Tone, sample_agent
from tests.support.waiting import until


@pytest.fixture
def no_sockets(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("a socket was used")

    monkeypatch.setattr(socket.socket, "bind", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def test_every_form_of_address(sample, no_sockets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = Agent("other", tenant="acme", skills=[skill(id="only")(lambda: "tenant's")])
    with TestClient([sample, other]) as client:
        for uri in (
            "add",
            "sample/add",
            "/sample/v1/add",
            "agent://example.com/sample/add",
            "agent+unix://sample/add",
        ):
            assert client.call(f"{uri}?b=2", {"a": 1}) == 3
        for uri in ("only", "acme/other", "acme/other/only", "agent://example.com/tenants/acme/other"):
            assert client.call(uri) == "tenant's"
        assert list(client.stream("shout", {"lines": iter("ab")})) == ["A", "B"]
        assert client.call("facts")["state"] == "the state"
        assert client.resolve("sample/add").entry["idempotent"] is True
        with pytest.raises(Problem, match="Did you mean 'add'"):
            client.call("sample/ad")
        with pytest.raises(Problem) as raised:
            client.call("add", {"a": "x"})
        assert raised.value.errors[0]["pointer"] == "/a"
        assert client.submit("add", {"a": 4}).result() == 4
    assert list(tmp_path.iterdir()) == []


async def test_the_same_from_an_async_test(sample, probe):
    client = TestClient(sample, answers=["casual"])
    with pytest.raises(RuntimeError, match="Enter"):
        client.call  # noqa: B018
    async with client:
        assert await client.call("greet") == "Hi"
        chunks = client.stream("trickle")
        assert await anext(chunks) == "first"
        await chunks.aclose()
        assert probe.log == ["cleaned up"]


def test_a_principal_replaces_authentication_but_not_scopes(probe):
    agent = sample_agent(
        probe, auth=lambda meta: meta.get("x-api-key") and Principal("key", "read"), scopes=["read"]
    )
    with TestClient(agent, principal=Principal("ada", ["read"])) as client:
        assert client.call("facts")["subject"] == "ada"
        assert client.call("facts", principal=None, api_key="k")["subject"] == "key"
        for principal, status in [("bob", "403"), (None, "401")]:
            with pytest.raises(Problem, match=status):
                client.call("facts", principal=principal)
        task = client.submit("facts")
        assert task.result()["subject"] == "ada"
        with pytest.raises(Problem, match="task-not-found"):
            client.task("sample", task.id, principal=Principal("bob", ["read"])).get()


def test_scopes_are_checked_where_flags_would_bring_the_authenticator():
    shop = Agent("shop", skills=[skill(id="hours")(lambda: "9 to 5")])
    shop.skill(lambda: "sold", id="sell", scopes=["sell"])

    @shop.skill(task=True, scopes=["buy"])
    async def buy(ctx: Context) -> str:
        return await ctx.call("sell", returns=str)

    with TestClient(shop) as client:
        assert client.call("hours") == "9 to 5"
        assert client.call("buy", principal=Principal("ada", ["buy", "sell"])) == "sold"
        for principal, status in [(None, "401"), ("bob", "403"), (Principal("eve", ["buy"]), "502.*403")]:
            with pytest.raises(Problem, match=status):
                client.call("buy", principal=principal)


def test_a_miswritten_call_says_how_to_write_it(sample):
    with TestClient(sample) as client:
        with pytest.raises(TypeError, match=r"parameters go in a mapping.*'word'"):
            client.call("add", word=1)
        with pytest.raises(TypeError, match="Did you mean 'timeout'"):
            client.call("add", timeot=1)


def test_scripted_answers_and_overrides():
    def database():
        raise AssertionError("the real one")

    @skill(task=True, resume=True)
    async def review(ctx: Context, db: Annotated[str, Depends(database)]) -> str:
        return f"{db} {(await ctx.ask('Which tone?', Tone)).value} {await ctx.ask('How long?', int)}"

    with TestClient(review, overrides={database: lambda: "fake"}, principal="ada") as client:
        assert client.call("review", answers=["rude", Tone.FORMAL, 3]) == "fake formal 3"
        assert client.call("review", answers={"How long?": 1, "Which tone?": "casual"}) == "fake casual 1"
        for answers, cause in [
            (["formal"], "How long.*has none"),
            ({"Which tone?": "rude"}, "invalid-input"),
        ]:
            with pytest.raises(Problem, match=cause):
                client.call("review", answers=answers)
        first, second = (
            client.task("app", task["id"]) for task in client.tasks("app", status="input-required")
        )
        assert (first.cancel()["status"], second.status()) == ("cancelled", "input-required")
        second.answer(5)
        assert [event.data for event in second.watch()][-1] == "fake formal 5"
        second.delete()


def test_a_lifespan_starts_and_ends_on_one_task_and_its_faults_surface():
    tasks = []

    async def lifespan():
        tasks.append(asyncio.current_task())
        yield
        tasks.append(asyncio.current_task())

    async def broken():
        raise OSError("no database")
        yield

    with TestClient(Agent("app", skills=[abs_of], lifespan=lifespan)):
        pass
    assert len(tasks) == 2 and tasks[0] is tasks[1]
    with (
        pytest.raises(SetupError, match="no database"),
        TestClient(Agent("app", skills=[abs_of], lifespan=broken)),
    ):
        pass
    assert "agentserve-client" not in [thread.name for thread in threading.enumerate()]


def abs_of(number: int) -> int:
    return abs(number)


async def test_the_blocking_client(serve, sample, probe):
    server = await serve(sample)
    uri = address_of(server)

    def use():
        with SyncClient(ca=server.ca, allow_networks=LOOPBACK, transport="wss") as client:

            def on_ask(question):
                assert threading.current_thread() is caller
                return client.call(f"{uri}/text", {"value": "formal"})

            caller = threading.current_thread()
            assert client.call(f"{uri}/greet", on_ask=on_ask) == "Good day"
            with pytest.raises(ZeroDivisionError):
                client.call(f"{uri}/work", on_progress=lambda progress: 1 / 0)
            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(lambda a: client.call(f"{uri}/add", {"a": a}), range(20))) == list(
                    range(20)
                )
            for chunk in client.stream(f"{uri}/trickle"):
                assert chunk == "first"
                break
            assert list(client.submit(f"{uri}/count", {"to": 2}).stream()) == [0, 1]
        with pytest.raises(RuntimeError, match="closed"):
            client.call(f"{uri}/add", {"a": 1})

    await asyncio.to_thread(use)
    await until(lambda: probe.log == ["cleaned up"])


def test_a_blocking_client_says_that_it_does_not_survive_a_fork(monkeypatch):
    with SyncClient() as client, monkeypatch.context() as child:
        child.setattr("os.getpid", lambda: 0)
        with pytest.raises(RuntimeError, match="fork"):
            client.call("agent+unix://sample/add")


async def test_a_blocking_client_asks_for_an_origins_token_on_the_callers_thread(serve, sample):
    server, askers = await serve(sample, no_grpc=True), set()

    def token():
        askers.add(threading.current_thread())
        return "secret"

    def use():
        with SyncClient(
            ca=server.ca, allow_networks=LOOPBACK, token={server.addresses.http: token}
        ) as client:
            client.call(f"{address_of(server)}/add", {"a": 1})
        return threading.current_thread()

    assert {await asyncio.to_thread(use)} == askers


def test_a_deployments_variables_lead_no_test_to_its_files(sample, tmp_path, monkeypatch):
    real = tmp_path / "real"
    monkeypatch.setenv("AGENTSERVE_STORE", f"sqlite:///{real}/tasks.db")
    monkeypatch.setenv("AGENTSERVE_STATE_DIR", str(real))
    monkeypatch.setenv("AGENTSERVE_AUDIT_DIR", str(real))
    with TestClient(sample) as client:
        assert client.submit("add", {"a": 1}).result() == 1
    assert not real.exists()
