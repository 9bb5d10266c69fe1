"""The commands for approvals, signals, retries and schedules."""

import asyncio

import pytest

from agentserve.cli.terminal import Terminal
from tests.support.fixtures.client import address_of
from tests.support.refunds import shop
from tests.support.waiting import until


@pytest.fixture
async def server(serve):
    return await serve(shop(), no_grpc=True)


@pytest.fixture
def uri(server):
    return address_of(server)


@pytest.fixture
def as_(shell):
    return lambda who, *arguments, **options: shell(*arguments, "--token", who, **options)


async def shown(as_, text, *command):
    async def has_text():
        return text in (out := (await as_(*command)).out) and out

    return await until(has_text)


async def test_a_call_says_whom_it_waits_for(as_, uri, server, make_client, monkeypatch):
    told, note = [], Terminal._note_approval
    monkeypatch.setattr(Terminal, "_note_approval", lambda *given: told.append(note(*given)))
    call = asyncio.create_task(as_("ann", "call", f"{uri}/refund", "--answer", "yes"))
    await until(lambda: told)
    client = await make_client(server, token="meg")
    await client.task(uri, (await anext(client.questions(uri)))["task"]).answer(False)
    assert (await call).value == [False, None]
    assert "Waiting for another caller with the scope refunds:approve: Refund?" in (await call).err
    own = await as_("ann", "call", f"{uri}/refund", "scope:=null", stdin=b"y\n")
    assert (own.value, "Refund? [y/n, optional note]" in own.err) == ([True, None], True)
    noted = await as_("ann", "call", f"{uri}/refund", "scope:=null", stdin=b"No, wrong account\n")
    assert noted.value == [False, "wrong account"]


async def test_an_approver_lists_and_decides(as_, uri):
    assert "Nothing waits" in (await as_("meg", "questions", uri)).err
    for verb, more, printed, result in [
        ("approve", [], ("", "Approved.\n"), [True, None]),
        ("deny", ["--note", "Too old."], ("", "Denied.\n"), [False, "Too old."]),
        ("answer", ["yes", "--json"], ("null\n", ""), [True, None]),
    ]:
        task = (await as_("ann", "call", f"{uri}/refund", "--detach")).value["id"]
        assert "ann asks: Refund?" in await shown(as_, task, "meg", "questions", uri)
        assert "asks a caller with refunds:approve: Refund?" in (await as_("ann", "tasks", "list", uri)).out
        assert "owner cannot" in (await as_("ann", "tasks", verb, uri, task, *more)).err
        assert await as_("meg", "tasks", verb, uri, task, *more) == (0, *printed)
        assert (await as_("ann", "tasks", "result", uri, task)).value == result


async def test_signals_steps_and_retries(as_, uri):
    task = (await as_("ann", "call", f"{uri}/collect", "--detach")).value["id"]
    line = await shown(as_, "waits for: signal note", "olga", "tasks", "list", uri, "--owner", "*")
    assert "of ann" in line and "used: 7 tokens in, 3 out, cost 0.25" in line
    for flag, value in [("--since", "2999-01-01"), ("--until", "2000-01-01T00:00+02:00"), ("--parent", task)]:
        assert "no such tasks" in (await as_("ann", "tasks", "list", uri, flag, value)).err
    assert "no signal" in (await as_("ann", "tasks", "signal", uri, task, "nope")).err
    for who, *signal in [("ann", "note", "plain text"), ("ann", "note", '"5"'), ("bank", "paid", "5")]:
        await as_(who, "tasks", "signal", uri, task, *signal)
    assert (await as_("ann", "tasks", "result", uri, task)).value == ["plain text", "5", 5]

    task = (await as_("ann", "call", f"{uri}/buy", "--detach")).value["id"]
    await as_("ann", "tasks", "result", uri, task)
    hold, charge = (await as_("olga", "tasks", "steps", uri, task)).out.splitlines()
    assert "succeeded" in hold and "The provider is down." in charge
    assert "Only an operator" in (await as_("ann", "tasks", "retry", uri, task, "--from", "hold")).err
    again = (await as_("ann", "tasks", "retry", uri, task)).value["id"]
    assert (await as_("ann", "tasks", "result", uri, again)).value == 2


async def test_schedules(as_, uri):
    create = ("ann", "schedules", "create", f"{uri}/digest")
    made = (await as_(*create, "top=5", "--cron", "0 7 * * *", "--tz", "Europe/Berlin")).value
    assert made["params"] == {"top": 5}
    await as_(*create, "--every", "86400", "--overlap", "allow")
    await as_(*create, "--at", "2999-01-01T00:00Z")
    out = (await as_("ann", "schedules", "list", uri)).out
    assert all(text in out for text in ("0 7 * * * (Europe/Berlin)", "every 86400 s", "at 2999-01-01T"))
    assert (await as_("ann", "schedules", "get", uri, made["id"])).value == made
    await as_("ann", "schedules", "delete", uri, made["id"])
    assert len((await as_("olga", "schedules", "list", uri, "--owner", "*", "--json")).lines) == 2
    assert "--owner '*'" in (await as_("olga", "schedules", "list", uri)).err
    assert (
        await as_("olga", "schedules", "list", uri, "--owner", "bob")
    ).err == "There are no such schedules.\n"
    assert "exactly one of --cron" in (await as_(*create)).err
    assert "not valid" in (await as_(*create, "--cron", "soon")).err


async def test_erasing_needs_a_yes(as_, uri, server, make_client):
    client = await make_client(server, token="ann")
    await client.submit(f"{uri}/refund")
    assert "Add --yes" in (await as_("ann", "erase", uri)).err
    assert [task async for task in client.tasks(uri)]
    await as_("ann", "erase", uri, "--yes")
    assert not [task async for task in client.tasks(uri)]


async def test_whoami(as_, uri):
    said = (await as_("olga", "whoami", uri)).value
    assert (said["subject"], said["operator"]) == ("olga", True)
