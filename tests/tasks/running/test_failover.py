"""Another Redis becomes the primary while a server runs."""

import asyncio
import contextlib
import itertools
from collections import Counter

import pytest
import redis

from agentserve import Agent, Context
from agentserve.core.problems import SetupError
from agentserve.security.development_ca import development_tls
from agentserve.storage.contract import Record, StoreError, Write
from agentserve.storage.open import choose_store
from agentserve.storage.redis.layout import running_key
from tests.support.redis_server import Sentinel
from tests.support.relay import Forwarder
from tests.support.waiting import until
from tests.support.wires.http import http_client

pytestmark = pytest.mark.slow

PASSWORD, SENTINEL_PASSWORD = "of-the-data", "of-the-sentinels"


@pytest.fixture
def replica(serve, stack):
    async def start(url):
        agent = Agent("work")

        @agent.skill(task=True, resume=True)
        async def double(n: int, ctx: Context) -> int:
            return await ctx.step("double", asyncio.sleep, 0, 2 * n)

        options = {"no_tls": True, "no_unix": True, "no_grpc": True, "rate_limit": "1000000/day"}
        server = await serve(agent, store=url, lease=2, task_attempts=100, **options)
        http = await stack.enter_async_context(http_client(server))
        http.runtime = server.runtime
        return http

    return start


@pytest.fixture
def start_sentinel(stack, tmp_path_factory):
    return lambda *arguments, **options: stack.enter_context(
        Sentinel(tmp_path_factory.mktemp("sentinel"), *arguments, **options)
    )


class Load:
    """Callers who submit without pause, and keep the number of each task that was acknowledged."""

    def __init__(self, http):
        self.http, self.statuses, self.acknowledged = http, Counter(), {}
        self._numbers, self._stopped = itertools.count(), False

    async def __aenter__(self):
        self._callers = [asyncio.create_task(self._submit()) for _ in range(4)]
        return self

    async def __aexit__(self, *exception):
        self._stopped = True
        await asyncio.gather(*self._callers)

    async def goes_on(self):
        wanted = len(self.acknowledged) + 20
        await until(lambda: len(self.acknowledged) >= wanted, "submits to be acknowledged", 60)

    async def all_finish(self):
        assert set(self.statuses) <= {202, 503}
        for task_id, n in self.acknowledged.items():
            task = (await self.http.get(f"/tasks/{task_id}", headers={"prefer": "wait=30"})).json()
            assert task.get("result") == 2 * n, task

    async def _submit(self):
        while not self._stopped:
            response = await self.http.post("/work/double", json={"n": (n := next(self._numbers))})
            self.statuses[response.status_code] += 1
            if response.status_code == 202:
                self.acknowledged[response.json()["id"]] = n
            await asyncio.sleep(0.02)


def ask(server, *command):
    with server.client() as client:
        return client.execute_command(*command)


def is_promoted(server):
    try:
        return ask(server, "INFO")["role"] == "master"
    except redis.ConnectionError:  # Sentinel drops its clients as it promotes it
        return False


async def copy(follower, port):
    ask(follower, "REPLICAOF", "127.0.0.1", port)
    await until(lambda: ask(follower, "INFO").get("master_link_status") == "up", "the copy")


async def everything_follows(http, primary):
    """The subscription, Docket's two, the heartbeat process and the counters are all at that server."""
    await until(lambda: ask(primary, "PUBSUB NUMSUB", "agentserve:changes")[0][1], "the subscription")
    await until(lambda: ask(primary, "PUBSUB NUMPAT"), "Docket's subscription")
    await until(lambda: any(one["cmd"] == "xreadgroup" for one in ask(primary, "CLIENT LIST")), "Docket")
    ask(primary, "DEL", beat := running_key(http.runtime.store.presence.name))
    await until(lambda: ask(primary, "EXISTS", beat), "the heartbeat")
    ask(primary, "DEL", "none", *ask(primary, "KEYS", "agentserve:limits*"))

    async def counted():
        await http.post("/work/double", json={"n": 0})
        return ask(primary, "KEYS", "agentserve:limits*")

    await until(counted, "the counters")
    assert (await http.get("/readyz")).status_code == 200


@pytest.mark.parametrize("first", ["demoted", "redirected"])
async def test_behind_one_address_the_old_primary_is_left_though_it_keeps_its_connections(
    start_redis, replica, stack, first
):
    old, new = (start_redis(repl_diskless_sync_delay=0) for _ in range(2))
    await copy(new, old.port)
    address = await Forwarder(old.port).start(stack)
    http = await replica(f"redis://127.0.0.1:{address.port}/0?min_replicas=1")
    async with Load(http) as load:
        await load.goes_on()
        if first == "redirected":
            address.target = new.port
        ask(new, "REPLICAOF", "NO", "ONE")
        await copy(old, new.port)
        if first == "demoted":  # so that dialling again at once still reaches the old one
            refused = load.statuses[503]
            await until(lambda: load.statuses[503] > refused + 8)
            address.target = new.port
        await load.goes_on()
    await load.all_finish()
    await everything_follows(http, new)


async def test_under_sentinel_a_killed_primary_is_replaced_and_nothing_acknowledged_is_lost(
    start_redis, start_sentinel, replica
):
    login = {"requirepass": PASSWORD, "masterauth": PASSWORD, "repl_diskless_sync_delay": 0}
    old, new = start_redis(**login), start_redis(**login)
    await copy(new, old.port)
    lines = f"auth-pass main {PASSWORD}", "down-after-milliseconds main 60000"
    absent, sentinel = (start_sentinel(old.port, *lines, requirepass=SENTINEL_PASSWORD) for _ in range(2))
    absent.kill()
    ask(sentinel, "SENTINEL", "RESET", "main")  # or it may count on the other's vote
    await until(lambda: ask(sentinel, "SENTINEL", "REPLICAS", "main"), "the Sentinel to find the copy")
    hosts = f"127.0.0.1:{absent.port},127.0.0.1:{sentinel.port}"
    http = await replica(
        f"redis+sentinel://:{PASSWORD}@{hosts}/main/0?sentinel_password={SENTINEL_PASSWORD}&min_replicas=1"
    )
    async with Load(http) as load:
        await load.goes_on()
        old.kill()
        ask(sentinel, "SENTINEL", "SET", "main", "down-after-milliseconds", 1000)
        await until(lambda: is_promoted(new), "the promotion", 60)
        ask(sentinel, "SENTINEL", "SET", "main", "down-after-milliseconds", 60000)
        old.options["replicaof"] = f"127.0.0.1 {new.port}"
        await asyncio.to_thread(old.start)
        await load.goes_on()
    assert load.statuses[503]
    await load.all_finish()
    await everything_follows(http, new)


async def test_over_tls_a_primary_that_still_takes_writes_is_left_once_the_sentinel_names_another(
    start_redis, start_sentinel, replica, tmp_path, free_tcp_port_factory
):
    tls, ports = development_tls(tmp_path, [], None), [free_tcp_port_factory() for _ in range(3)]
    files = {"tls_cert_file": tls.cert, "tls_key_file": tls.key, "tls_ca_cert_file": tls.development_ca}
    files |= {"tls_auth_clients": "no", "tls_replication": "yes"}
    _, new = (start_redis(tls_port=port, **files) for port in ports[:2])
    sentinel = start_sentinel(ports[0], tls_port=ports[2], **files)
    http = await replica(f"rediss+sentinel://127.0.0.1:{ports[2]}/main?ssl_ca_certs={tls.development_ca}")
    assert (await http.post("/work/double", json={"n": 0})).status_code == 202
    ask(sentinel, "SENTINEL", "REMOVE", "main")
    ask(sentinel, "SENTINEL", "MONITOR", "main", "127.0.0.1", ports[1], 1)
    await everything_follows(http, new)
    sentinel.kill()
    async with Load(http) as load:
        await load.goes_on()
    await load.all_finish()


async def test_start_up_says_what_is_wrong_with_the_sentinels(redis_server, start_sentinel):
    sentinel = start_sentinel(redis_server.port, requirepass=SENTINEL_PASSWORD)

    async def refusal(rest):
        with pytest.raises(SetupError) as caught:
            await choose_store(f"redis+sentinel://127.0.0.1:{sentinel.port}/{rest}", None).open()
        assert SENTINEL_PASSWORD not in str(caught.value)
        return str(caught.value)

    for login in ("", f"?sentinel_password={SENTINEL_PASSWORD}x"):
        assert "?sentinel_password=" in await refusal(f"main{login}")
    assert "does not monitor `other`" in await refusal(f"other?sentinel_password={SENTINEL_PASSWORD}")
    sentinel.kill()
    assert "Start them" in await refusal(f"main?sentinel_password={SENTINEL_PASSWORD}")


async def test_with_min_replicas_a_write_that_no_replica_has_is_not_acknowledged(start_redis, stack):
    primary, follower = start_redis(repl_diskless_sync_delay=0), start_redis()
    await (store := choose_store(f"{primary.url}?min_replicas=1&socket_timeout=2", None)).open()
    stack.push_async_callback(store.close)
    for write in (store.write(Write(Record.value("early", b""), None)), store.tidy()):
        with pytest.raises(StoreError, match="0 of its replicas"):
            await write
    await copy(follower, primary.port)

    async def works():
        with contextlib.suppress(StoreError):
            return await store.tidy() is None

    await until(works)
    assert await store.write(Write(Record.value("late", b""), None))
    assert ask(follower, "EXISTS", "agentserve:value:late")
