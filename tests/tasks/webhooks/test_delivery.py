import asyncio
import json
from collections.abc import AsyncIterator

import pytest
from standardwebhooks import Webhook as Verifier
from standardwebhooks import WebhookVerificationError

from agentserve import Agent, Problem
from agentserve.security.development_ca import development_tls
from tests.support.emitting import shop
from tests.support.fixtures.webhooks import SECRET
from tests.support.waiting import until
from tests.support.wires.http import http_client

agent = Agent("sample")


@agent.skill(task=True)
async def count(to: int = 3) -> AsyncIterator[int]:
    for number in range(to):
        yield 2**70 + number


@agent.skill(task=True)
async def fail() -> None:
    raise Problem(409, "No.", code="refused")


@pytest.fixture
def start(receiver, serve, stack):
    async def start(store=None, **options):
        options = receiver.settings | ({"store": store} if store else {}) | options
        server = await serve(agent, no_tls=True, no_unix=True, no_grpc=True, **options)
        http = await stack.enter_async_context(http_client(server))

        async def submit(skill="count", url=receiver.url, **params):
            return (await http.post(f"/sample/{skill}", json=params, headers={"webhook": url})).json()

        async def settled(task):
            async def done():
                record = await server.repository.load(task["id"])
                return record.finished and all(hook.cursor == record.seq for hook in record.webhooks)

            await until(done, "the task and its webhooks to finish")

        server.submit, server.settled = submit, settled
        server.repository, server.webhooks = (
            server.runtime.services["tasks"].repository,
            server.runtime.services["webhooks"],
        )
        return server

    return start


def signed(post):
    try:
        return bool(Verifier(SECRET).verify(post.body, post.headers))
    except WebhookVerificationError:
        return False


def in_order(events):
    return [event["seq"] for event in events] == list(range(1, len(events) + 1))


async def test_every_transport_can_name_a_webhook(receiver, wire_to):
    wire = await wire_to(agent, **receiver.settings)
    await wire.open("fail", meta={"webhook": receiver.url})
    last = (await receiver.all())[-1]
    assert (last["type"], last["skill"], last["data"]["code"]) == ("task.error", "fail", "refused")


async def test_two_servers_send_each_event_once_in_order_with_a_shared_secret(
    receiver, start, store_url, tmp_path
):
    first, _ = [await start(store_url, webhook_secret=()) for _ in range(2)]
    secret_file = tmp_path / "state" / "webhook-secret"
    assert secret_file.stat().st_mode & 0o077 == 0
    task = await first.submit(to=40)
    await first.settled(task)
    events = await receiver.all(secret_file.read_text().strip())
    assert in_order(events)
    assert [event["data"] for event in events if event["type"] == "task.chunk"] == [
        2**70 + n for n in range(40)
    ]
    assert {(event["task"], event["agent"]) for event in events} == {(task["id"], "sample")}
    assert {post.path for post in receiver.posts} == {"/hook?key=private"}
    assert len({post.headers["webhook-id"] for post in receiver.posts}) == len(events)


async def test_retries_go_on_after_a_restart(receiver, start, store_url, caplog):
    receiver.reply = lambda event: 204 if event["seq"] < 3 else 500
    first = await start(store_url)
    await first.submit()
    await until(lambda: sum(post.status == 500 for post in receiver.posts) >= 3)
    await first.__aexit__(None, None, None)
    receiver.reply = lambda event: 204
    await start(store_url)
    assert in_order(await receiver.all())
    tries = [post for post in receiver.posts if json.loads(post.body)["seq"] == 3]
    assert len({(post.headers["webhook-id"], post.body) for post in tries}) == 1
    assert f"{receiver.origin} answered 500" in caplog.text and "private" not in caplog.text


async def test_silence_is_retried(receiver, start, caplog):
    receiver.reply = lambda event: None
    await (await start(webhook_timeout=0.5)).submit()
    await until(lambda: len(receiver.posts) >= 2)
    assert {json.loads(post.body)["seq"] for post in receiver.posts} == {1}
    assert "no reply came in 0.5 s (--webhook-timeout)" in caplog.text
    receiver.reply = lambda event: 204
    assert (await receiver.all())[-1]["type"] == "task.result"


async def test_redirects_and_requests_to_wait_are_retried(receiver, start):
    replies = iter([f"307\r\nlocation: {receiver.origin}/elsewhere", "429\r\nretry-after: 1"])
    receiver.reply = lambda event: next(replies, 204)
    await (await start()).submit()
    assert in_order(await receiver.all())
    assert [json.loads(post.body)["seq"] for post in receiver.posts[:4]] == [1, 1, 1, 2]
    assert {post.path for post in receiver.posts} == {"/hook?key=private"}
    assert receiver.posts[2].at - receiver.posts[1].at > 0.9


async def test_a_dead_receiver_costs_a_bounded_number_of_tries(receiver, start, caplog):
    server = await start(webhook_attempts=2)
    task = await server.submit(url="", to=30)
    await server.settled(task)
    hook = await server.webhooks.new(receiver.url)
    receiver.reply = lambda event: 503
    await server.runtime.services["tasks"].repository.update(
        task["id"], lambda change: change.task.webhooks.append(hook)
    )
    await server.settled(task)
    assert [json.loads(post.body)["type"] for post in receiver.posts] == ["task.status"] * 2 + [
        "task.result"
    ] * 2
    await until(lambda: caplog.text.count("Giving up") == 2)


async def test_410_ends_the_webhook(receiver, start):
    receiver.reply = lambda event: 410
    server = await start()
    await server.settled(await server.submit())
    assert len(receiver.posts) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"webhook_origins": ()},
            "Webhooks are off here. The operator turns them on by listing origins in --webhook-",
        ),
        ({"webhook_origins": "https://hooks.example"}, "not among the origins in --webhook-origins"),
        ({"webhook_origins": "*", "allow_networks": ()}, "--allow-networks"),
    ],
)
async def test_a_refusal_names_the_flag_and_stores_nothing(start, options, words):
    server = await start(**options)
    problem = await server.submit()
    assert problem["status"] == 403 and words in problem["detail"]
    assert not await server.repository.queues() and await server.repository.count("timer") == 0


@pytest.mark.parametrize("withdrawn", [{"allow_networks": ()}, {"webhook_origins": "https://hooks.example"}])
async def test_the_rules_are_applied_again_when_sending(receiver, start, withdrawn):
    hook = await (first := await start()).webhooks.new(receiver.url)
    await first.__aexit__(None, None, None)
    server = await start(webhook_attempts=1, **withdrawn)
    await server.settled(task := await server.submit(url=""))
    await server.webhooks.attach(task["id"], hook)
    await server.settled(task)
    assert receiver.posts == []


async def test_a_bridge_brings_its_own_payload_and_headers(receiver, start, store_url):
    server = await start(store_url)
    webhooks = server.webhooks

    async def brief(task, event):
        return json.dumps({"state": task.status}).encode() if event.kind == "result" else None

    webhooks.styles["brief"] = brief
    await server.settled(task := await server.submit(url=""))
    hook = await webhooks.new(
        receiver.url, id="é\n", style="brief", headers={"Authorization": "Bearer letmein"}
    )
    await webhooks.attach(task["id"], hook)
    await server.settled(task)
    assert receiver.taken() == [{"state": "succeeded"}]
    assert receiver.posts[0].headers["authorization"] == "Bearer letmein"
    stored = await server.repository.load(task["id"])
    assert b"letmein" not in stored.encode()
    assert webhooks.headers(stored.webhooks[0]) == {"authorization": "Bearer letmein"}
    await webhooks.detach(task["id"], hook.id)
    assert (await server.repository.load(task["id"])).webhooks == []


async def test_a_bridges_webhooks_are_bounded_and_checked(receiver, start):
    server = await start()
    webhooks, task = server.webhooks, await server.submit(url="")
    for headers in ({"Host": "a"}, {"webhook-id": "a"}, {"a b": "c"}, {"a": "b\r\nc: d"}, {"a": "b" * 9000}):
        with pytest.raises(Problem, match="header"):
            await webhooks.new(receiver.url, headers=headers)
    with pytest.raises(Problem, match="task-not-found"):
        await webhooks.attach("0" * 46, await webhooks.new(receiver.url))
    for number in [*range(10), 0]:
        await webhooks.attach(task["id"], await webhooks.new(receiver.url, id=str(number)))
    with pytest.raises(Problem, match="10 webhooks"):
        await webhooks.attach(task["id"], await webhooks.new(receiver.url))


async def test_an_https_receiver_is_sent_to_only_when_its_certificate_is_trusted(
    receiver, start, tmp_path, caplog
):
    tls = development_tls(tmp_path, [], None)
    async with await asyncio.start_server(receiver, "127.0.0.1", 0, ssl=tls.server_context()) as listener:
        origin = f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        doubting = await start(webhook_origins=origin)
        await doubting.submit(url=origin)
        await until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        await doubting.__aexit__(None, None, None)
        assert receiver.posts == []
        await start(webhook_origins=origin, ca=tls.development_ca)
        assert in_order(await receiver.all())


async def test_a_call_that_is_not_a_task_cannot_name_a_webhook(receiver, wire_to):
    runs = []

    async def direct() -> None:
        runs.append("ran")

    wire = await wire_to(Agent("sample", skills=[direct]), **receiver.settings)
    meta = {"webhook": receiver.url, "idempotency-key": "k"}
    problem = await wire.problem("direct", meta=meta)
    assert (problem["code"], runs) == ("malformed", []) and "respond-async" in problem["detail"]
    await wire.call("direct", meta=meta | {"prefer": "respond-async"})
    assert (await receiver.all())[-1]["type"] == "task.result"


async def test_retries_go_on_after_a_kill_in_the_middle_of_one(receiver, run, store_url, tmp_path):
    """The first server's short timeout makes its claim run out soon, and may make it repeat event 1."""
    (tmp_path / "app.py").write_text(
        "from agentserve import skill\n@skill(task=True)\nasync def one() -> int: return 1\n"
    )
    flags = ["--no-tls", "--no-grpc", "--store", store_url, "--webhook-backoff", 0.02]
    flags += ["--webhook-origins", receiver.origin, "--allow-networks", "127.0.0.1/32"]
    replies = iter([500])
    receiver.reply = lambda body: 204 if body["seq"] == 1 else next(replies, None)
    first = await asyncio.to_thread(run("app", *flags, "--webhook-timeout", 1).ready)
    async with http_client(first) as web:
        assert (
            await web.post("/app/one", headers={"webhook": receiver.url, "prefer": "wait=20"})
        ).json() == 1
    await until(lambda: any(post.status is None for post in receiver.posts))
    first.kill()
    assert {json.loads(post.body)["seq"] for post in receiver.posts} == {1, 2}
    receiver.reply = lambda body: 204
    run("app", *flags, "--webhook-secret", SECRET)  # which tells its posts from the first server's last
    await until(lambda: json.loads(receiver.posts[-1].body)["type"] == "task.result")
    assert [json.loads(post.body)["seq"] for post in receiver.posts if signed(post)] == [2, 3]
    assert len({post.headers["webhook-id"] for post in receiver.posts}) == 3


async def test_emitted_chunks_and_the_result_are_events_of_their_own(web, receiver):
    http = await web(shop(), **receiver.settings)
    await http.post("/shop/buy_task", json={"words": ["a"]}, headers={"webhook": receiver.url})
    events = [
        (event["type"], event["data"]) for event in await receiver.all() if event["type"] != "task.status"
    ]
    assert events == [("task.chunk", "a"), ("task.result", {"total": 1})]
