"""What is particular to PostgreSQL. test_contract.py has what every store must do."""

import asyncio
import contextlib
import os
import random
import socket
import stat
from urllib.parse import parse_qsl, quote, urlsplit

import asyncpg
import pytest
import trustme
from limits import parse

from agentserve.core.problems import SetupError
from agentserve.storage.contract import ANY, FORMAT, Append, Logged, Record, StoreError, StoreFull, Write
from agentserve.storage.counters import Claim
from agentserve.storage.open import choose_store
from agentserve.storage.postgres import changes, connection
from agentserve.storage.postgres import store as postgres_store
from agentserve.storage.postgres.location import Location
from tests.support.postgres_server import PASSWORD, PgBouncer, PostgresServer, execute
from tests.support.waiting import until


def note(id="n", revision=1, body=b"", **indexes):
    return Record("note", id, revision, body, indexes)


@pytest.fixture
def opened(stack, postgres_store_url, tmp_path):
    async def open_store(url=postgres_store_url):
        await (store := choose_store(url, lambda: tmp_path)).open()
        stack.push_async_callback(store.close)
        return store

    return open_store


@pytest.fixture
def refusal(opened):
    async def message(url):
        with pytest.raises(SetupError) as refused:
            await opened(url)
        assert PASSWORD not in str(refused.value) and "wrong-word" not in str(refused.value)
        return str(refused.value)

    return message


@pytest.fixture
def sql(shared_postgres, postgres_schema):
    return lambda *statements: execute(
        shared_postgres.url, f"SET search_path = {postgres_schema}", *statements
    )


async def hears(reader, writer):
    """Waits until `reader` has been told of one of the other's writes by its id."""
    reader.watchers["note"] = (heard := []).append

    async def told():
        with contextlib.suppress(StoreError):
            await writer.write(Write(note("news"), ANY))
        return "news" in heard

    await until(told)
    return heard


@pytest.mark.parametrize(
    ("url", "passed", "public"),
    [
        ("postgres://u:p@h:5432/d", {}, False),
        ("postgresql+asyncpg://u:p@h/d?ssl=true", {"sslmode": "require"}, False),
        ("postgres://u:p@h/d?sslmode=require&channel_binding=require", {"sslmode": "verify-full"}, True),
        ("postgres://u:p@h/d?sslrootcert=system&connect_timeout=3", {"sslmode": "verify-full"}, True),
        ("postgres://u:p@h/d?sslmode=verify-full", {"sslmode": "verify-full"}, True),
        ("postgres://u.x:p@h:6543/d?pgbouncer=true&connection_limit=1&supa=base-pooler.x", {}, False),
        ("postgres://u:p@h/d?options=endpoint%3Dep-1", {"options": "endpoint=ep-1"}, False),
        ("postgres://u:p@h/d?options=-c+a%3D1+-c+b%3D2", {"options": "-c a=1 -c b=2"}, False),
        ("postgres://u:p@/d?host=/cloudsql/a:b:c", {"host": "/cloudsql/a:b:c"}, False),
        ("postgres://u:p@[::1]:1,b:2/d", {"target_session_attrs": "read-write"}, False),
    ],
)
def test_the_urls_of_hosted_services_are_read(url, passed, public, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PGSSLROOTCERT", raising=False)
    where = choose_store(url, lambda: tmp_path).location
    assert dict(parse_qsl(where.dsn.partition("?")[2])) == {"application_name": "agentserve"} | passed
    assert where.public_authorities is public
    assert ":p@" not in f"{where} {where!r}"


@pytest.mark.parametrize(
    "rest",
    [
        *("u:SECRET/x@h/d", "u:12/SECRET@h/d", "u:SECRET#x@h/d", "u:12?SECRET=x@h/d", "u:[SECRET@h/d"),
        *(
            "h/d?SECRET=1",
            "h/d?sslmode=SECRET",
            "h/d?schema=SECRET%22",
            "h/d?connections=0",
            "h/d?direct=a/b@c",
        ),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(rest):
    with pytest.raises(SetupError, match="--store") as refused:
        Location.parse(f"postgresql://{rest}")
    assert "SECRET" not in str(refused.value)


async def test_start_up_says_what_is_wrong(refusal, postgres_store_url, shared_postgres, shared_pgbouncer):
    url = postgres_store_url
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Start it" in await refusal(
            url.replace(str(shared_postgres.port), str(closed.getsockname()[1]))
        )
    for either in (url, shared_pgbouncer.url):
        assert "refused the login" in await refusal(either.replace(PASSWORD, "wrong-word"))
    assert "Create it" in await refusal(url.replace("/agents?", "/absent?"))
    assert "rejected SSL" in await refusal(f"{url}&sslmode=require")
    strict = quote(r"-c default_transaction_isolation=serializable")
    assert "read committed" in await refusal(f"{url}&options={strict}")
    assert "ALTER ROLE" in await refusal(f"{shared_pgbouncer.url}?options={strict}")
    assert "leads to a pooler" in await refusal(f"{url}&direct=127.0.0.1:{shared_pgbouncer.port}")
    other = quote(shared_postgres.url.removesuffix("agents") + "postgres", safe="")
    assert "another database" in await refusal(f"{url}&direct={other}")


async def test_a_role_needs_only_a_schema_and_few_connections(
    opened, refusal, shared_postgres, postgres_schema
):
    name = postgres_schema
    shared_postgres.administer(f"CREATE ROLE {name} LOGIN PASSWORD 'a@b/{PASSWORD}' CONNECTION LIMIT 3")
    url = f"postgres://{name}:a@b%2F{PASSWORD}@127.0.0.1:{shared_postgres.port}/agents?schema={name}"
    assert f'CREATE SCHEMA "{name}" AUTHORIZATION' in await refusal(url)
    shared_postgres.administer(f"CREATE SCHEMA {name} AUTHORIZATION {name}")
    store = await opened(url)
    assert await store.write(Write(note(all=0), None))
    assert await asyncio.gather(*(store.count("note", "all") for _ in range(50))) == [1] * 50


async def test_a_tls_file_that_cannot_be_used_is_named(refusal, postgres_store_url, tmp_path):
    url = f"{postgres_store_url}&sslmode=verify-full"
    for name in ("sslrootcert", "sslcert"):
        assert f"Correct {name}={tmp_path}/no.pem" in await refusal(f"{url}&{name}={tmp_path}/no.pem")
    assert "PEM files" in await refusal(f"{url}&sslrootcert={__file__}")


async def test_the_remedy_for_another_role_s_schema_works(opened, refusal, shared_postgres, postgres_schema):
    name = postgres_schema
    shared_postgres.administer(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
    shared_postgres.administer(f"CREATE SCHEMA {name}")
    url = f"postgres://{name}:{PASSWORD}@127.0.0.1:{shared_postgres.port}/agents?schema={name}"
    shared_postgres.administer((await refusal(url)).split("`")[1].replace("ROLE", name))
    await opened(url)


async def test_another_programs_tables_are_left_alone(refusal, postgres_store_url, postgres_schema, sql):
    sql(f"CREATE SCHEMA {postgres_schema}", "CREATE TABLE entries (mine text)")
    assert "another program's" in await refusal(postgres_store_url)
    assert sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema") == [("entries",)]


@pytest.mark.parametrize("way", ["postgres", "pgbouncer"])
async def test_replicas_that_start_together_make_the_schema_once(opened, request, sql, way):
    url = request.getfixturevalue(f"{way}_store_url")
    await asyncio.gather(*(opened(url) for _ in range(6)))
    assert sql("TABLE store_format") == [(FORMAT,)]


async def test_a_newer_format_stops_writes_and_start_up(opened, refusal, postgres_store_url, sql):
    store = await opened()
    sql("UPDATE store_format SET number = number + 1")
    with pytest.raises(StoreError, match="another version"):
        await store.write(Write(note(), None))
    assert "Run the newer version" in await refusal(postgres_store_url)


async def test_writes_that_come_together_share_a_commit_and_a_notice(opened, sql):
    store = await opened()
    await store.write(Write(note("0"), None))
    won = await asyncio.gather(*(store.write(Write(note(str(id)), None)) for id in range(100)))
    assert won == [False] + [True] * 99
    assert sql("SELECT count(DISTINCT xmin::text) FROM records") == [(2,)]
    assert sql("SELECT cardinality(notices) FROM changes") == [(1,), (1,)]


async def test_a_write_that_is_rejected_does_not_fail_its_batch_or_quote_its_row(opened):
    store, item = await opened(), Logged(1, "line", b"", 0)
    twice = Write(note("private"), None, [item, item])
    bad, good = await asyncio.gather(
        store.write(twice), store.write(Write(note(), None)), return_exceptions=True
    )
    assert (type(bad), good) == (StoreError, True)
    assert b"private".hex() not in str(bad) and await store.get("note", "private") is None


async def test_crossed_writes_of_several_records_neither_deadlock_nor_lose_a_change(opened):
    stores, ids = [await opened() for _ in range(3)], list("abcdef")

    async def move(store, chance):
        for _ in range(8):
            pair = chance.sample(ids, 2)
            while True:
                found = {record.id: record for record in await store.get_many("note", pair)}
                before = [found[id].revision if id in found else None for id in pair]
                writes = [Write(note(id, (old or 0) + 1), old) for id, old in zip(pair, before, strict=True)]
                if await store.write(*writes):
                    break

    await asyncio.gather(*(move(store, random.Random(n)) for n, store in enumerate(stores * 4)))
    assert sum(record.revision for record in await stores[0].get_many("note", ids)) == 12 * 8 * 2


async def test_a_locked_row_holds_up_only_its_own_write(opened, stack, shared_postgres, postgres_schema):
    store = await opened()
    await store.write(Write(note("held"), None), Write(note("old")._replace(expires=1), None))
    stack.callback((rival := await asyncpg.connect(shared_postgres.url)).terminate)
    await rival.execute(f"BEGIN; SELECT FROM {postgres_schema}.records FOR UPDATE")
    held = asyncio.ensure_future(store.write(Write(note("held", 2), 1), Write(note("along"), None)))
    await asyncio.sleep(0)
    assert await store.write(Write(note("free"), None))
    assert await store.append("note", [Append(id, 1, 2, b"", []) for id in ("held", "free")]) == [False, True]
    await store.tidy()
    assert not held.done() and await store.get("note", "along") is None
    await rival.execute("COMMIT")
    assert await held and await store.get("note", "along")


@pytest.mark.parametrize("way", ["itself", "polling", "direct"])
async def test_no_change_goes_unheard(opened, postgres_store_url, pgbouncer_store_url, shared_postgres, way):
    direct = f"{pgbouncer_store_url}&direct=127.0.0.1:{shared_postgres.port}&application_name=listens"
    urls = {"itself": postgres_store_url, "polling": pgbouncer_store_url, "direct": direct}
    reader, *writers = await opened(urls[way]), await opened(), await opened(pgbouncer_store_url)
    heard, ids = await hears(reader, writers[0]), [f"{number:0200}" for number in range(300)]
    await asyncio.gather(*(writers[n % 2].write(Write(note(id), None)) for n, id in enumerate(ids)))
    await until(lambda: set(ids) <= set(heard))
    heard.clear()
    await writers[0].write(Write(note("x" * 9000), None))
    await until(lambda: None in heard)
    if way == "direct":
        query = "SELECT FROM pg_stat_activity WHERE application_name = 'listens' AND query LIKE 'LISTEN%'"
        assert shared_postgres.administer(query)


async def test_polling_hears_a_transaction_that_commits_after_a_later_one(
    opened, stack, pgbouncer_store_url, shared_postgres, postgres_schema
):
    reader, writer = await opened(pgbouncer_store_url), await opened()
    await hears(reader, writer)
    stack.callback((slow := await asyncpg.connect(shared_postgres.url)).terminate)
    notice = "ARRAY[E'other\\nnote \"slow\"']"
    await slow.execute(
        f"BEGIN; INSERT INTO {postgres_schema}.changes VALUES (pg_current_xact_id(), 0, {notice})"
    )
    heard = await hears(reader, writer)
    await slow.execute("COMMIT")
    await until(lambda: "slow" in heard)


async def test_a_full_disk_refuses_what_adds_and_allows_deleting(opened, sql):
    store = await opened()
    await store.write(Write(note("old"), None))
    sql(
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END'",
        "CREATE TRIGGER no_room BEFORE INSERT ON records FOR EACH ROW WHEN (length(new.body) > 999) "
        "EXECUTE FUNCTION no_room()",
    )
    large, small = (store.write(Write(note(str(size), body=bytes(size)), None)) for size in (1000, 10))
    refused, written = await asyncio.gather(large, small, return_exceptions=True)
    assert (type(refused), written) == (StoreFull, True)
    sql("CREATE TRIGGER no_room BEFORE INSERT ON changes EXECUTE FUNCTION no_room()")
    assert await store.write(Write(note("old"), 1, delete=True))
    with pytest.raises(StoreFull):
        await store.tidy()
    sql("DROP FUNCTION no_room CASCADE")
    await store.tidy()


async def test_a_purge_removes_what_has_expired_and_vacuums(opened, sql):
    store = await opened()
    await store.write(Write(note()._replace(expires=1), None, entries={"page": b"1"}))
    await store.purge()
    assert sql("SELECT FROM records UNION ALL SELECT FROM entries") == []
    assert sql("SELECT pg_stat_get_vacuum_count('entries'::regclass)") == [(1,)]


async def test_a_refusal_by_one_limit_uses_up_no_other_and_a_window_ends(opened, sql):
    counters = (await opened()).counters(None)
    tight, loose = Claim(parse("1/day"), "a\0" * 3000), Claim(parse("9/day"), "a")

    async def take(*claims, spend=True):
        room, usage = await counters.take(list(claims), spend)
        return room, [(used, 0 < left <= 86400.001) for used, left in usage]

    assert await take(tight, spend=False) == (True, [(0, False)])
    both = [(1, True), (1, True)]
    assert await asyncio.gather(take(tight, loose), take(loose, tight)) == [(True, both), (False, both)]
    sql("UPDATE counters SET expires = 1")
    assert await take(tight, loose) == (True, both)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_has_none_of_the_connections(opened):
    await (await opened()).count("note", "all")
    numbers = list(connection._descriptors())
    # Unlike subprocess, a process pool's fork goes on to run Python.
    if (child := os.fork()) == 0:
        os._exit(sum(stat.S_ISSOCK(os.fstat(number).st_mode) for number in numbers))
    assert numbers and os.waitpid(child, 0)[1] == 0


async def test_a_silent_network_fails_all_who_wait_and_is_left_behind(
    opened, stack, monkeypatch, postgres_store_url, shared_postgres
):
    carrying, ends, copies = set(), [], []

    async def copy(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if writer in carrying:
                    writer.write(data)

    async def carry(reader, writer):
        copies.append(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", shared_postgres.port)
        ends.extend([writer, far_writer])
        carrying.update([writer, far_writer])
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def close():
        relay.close()
        for end in ends:
            end.transport.abort()
        await asyncio.gather(*copies)

    relay = await asyncio.start_server(carry, "127.0.0.1", 0)
    stack.push_async_callback(close)
    port = relay.sockets[0].getsockname()[1]
    store = await opened(postgres_store_url.replace(f":{urlsplit(postgres_store_url).port}/", f":{port}/"))
    carrying.clear()
    with monkeypatch.context() as patch:
        patch.setattr(postgres_store, "PATIENCE", 0.2)
        failed = await asyncio.gather(
            *(store.write(Write(note(), ANY)) for _ in range(500)), return_exceptions=True
        )
    assert {str(error).rpartition(": ")[2] for error in failed} == {"it did not answer in time"}
    assert await store.write(Write(note(), None))


@pytest.mark.slow
async def test_a_store_outlives_a_restart_and_a_spell_as_a_standby_over_tls(
    opened, refusal, stack, monkeypatch
):
    server, authority = PostgresServer(ssl="on"), trustme.CA()
    pem = server.private_file(
        "server.pem", authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    )
    server.options |= {"ssl_cert_file": pem, "ssl_key_file": pem}
    stack.enter_context(server)
    trusted = server.private_file("ca.pem", authority.cert_pem.bytes())
    bound = f"{server.url}?sslmode=require&channel_binding=require"
    assert "sslrootcert=FILE" in await refusal(bound)
    writer = await opened(f"{bound}&sslrootcert={trusted}")
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    reader = await opened(bound)
    heard = await hears(reader, writer)
    await writer.presence.start(lease=2)
    assert await writer.write(Write(note("kept"), None))

    heard.clear()
    server.kill()
    with pytest.raises(StoreError):
        await reader.get("note", "kept")
    await until(lambda: None in heard)
    standby = server.private_file("data/standby.signal", b"")
    await asyncio.to_thread(server.start)
    assert "Point --store at the primary" in await refusal(bound)
    with pytest.raises(StoreError, match="read-only"):
        await writer.write(Write(note(), None))
    server.stop()
    standby.unlink()
    await asyncio.to_thread(server.start)

    await hears(reader, writer)
    assert await reader.get("note", "kept")
    await until(lambda: reader.presence.is_running(writer.presence.name))


async def test_a_write_that_is_made_after_it_timed_out_is_heard_by_its_own_process(
    opened, stack, monkeypatch, shared_postgres, postgres_schema
):
    store = await opened()
    heard = await hears(store, await opened())
    stack.callback((rival := await asyncpg.connect(shared_postgres.url)).terminate)
    await rival.execute(f"ALTER FUNCTION {postgres_schema}.write RESET lock_timeout")
    await store.write(Write(note("first"), None))  # so that the statement is prepared
    await rival.execute(f"BEGIN; LOCK {postgres_schema}.changes")
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="in time"):
        patch.setattr(postgres_store, "PATIENCE", 0.2)
        await store.write(Write(note("late"), None))
    await rival.execute("COMMIT")
    await until(lambda: store.get("note", "late"))
    await until(lambda: "late" in heard)


async def test_a_notice_that_is_not_ours_does_not_end_the_listening(opened, sql, postgres_schema):
    reader, writer = await opened(), await opened()
    await hears(reader, writer)
    sql(f"SELECT pg_notify('{postgres_schema}', E'other\\nnote ' || repeat('[', 7000))")
    await hears(reader, writer)


async def test_polling_goes_on_while_the_direct_address_is_silent(
    opened, monkeypatch, pgbouncer_store_url, shared_postgres
):
    async def never(where):
        await asyncio.Event().wait()

    monkeypatch.setattr(changes, "connect", never)
    await hears(
        await opened(f"{pgbouncer_store_url}&direct=127.0.0.1:{shared_postgres.port}"), await opened()
    )


@pytest.mark.slow
async def test_no_setting_is_left_in_a_poolers_sessions(opened, stack, shared_postgres, postgres_schema):
    pooler = stack.enter_context(PgBouncer(shared_postgres))
    held = [await asyncpg.connect(pooler.url) for _ in range(3)]

    async def changed_settings():
        """In three sessions, which is all that there are or nearly."""
        query = "SELECT name FROM pg_settings WHERE source = 'session' AND name = 'jit'"
        await asyncio.gather(*(one.execute("BEGIN") for one in held))
        found = [await one.execute(query) for one in held]
        await asyncio.gather(*(one.execute("COMMIT") for one in held))
        return found

    for one in held:
        stack.callback(one.terminate)
    before = await changed_settings()
    store = await opened(f"{pooler.url}?schema={postgres_schema}")
    assert await store.write(Write(note(), None)) and await store.get("note", "n")
    await store.counters(None).take([Claim(parse("1/day"), "a")], True)
    assert await changed_settings() == before == ["SELECT 0"] * 3


async def test_a_pooler_has_no_encoding_to_set_before_each_statement(stack, pgbouncer_store_url):
    """It sets a client's own wherever the session's is spelt otherwise."""
    stack.callback((client := await connection.connect(Location.parse(pgbouncer_store_url))).terminate)
    assert client.get_settings().client_encoding == await client.fetchval("SHOW client_encoding")
