"""What the client adds to a binding: types, callbacks, flow control, pooling and clear refusals."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

import pytest

from agentserve import Agent, Client, Context, Problem, SetupError
from agentserve.client.errors import AddressRefused, NoTransport
from agentserve.client.net.guard import LOOPBACK, Guard
from tests.support.fixtures.client import address_of
from tests.support.sample import Parcel, Tone
from tests.support.waiting import until

TWO_WAY = pytest.mark.parametrize("binding", ["wss", "unix", "grpc", "mqtt"])
ONE_BINDING = pytest.mark.parametrize("binding", ["wss"])


async def test_values_and_types_go_both_ways(client_to, sample):
    client, uri = await client_to(sample)
    parcel = Parcel(label="é", content=b"\xff\x00", count=2**70)
    assert await client.call(f"{uri}/forward", {"parcel": parcel}, returns=Parcel) == parcel
    assert await client.call(f"{uri}/add?a=1&b=100", {"b": 2}) == 3
    assert await client.call(f"{uri}/text?value=007") == "007"
    assert await client.call(f"{uri}/count", {"to": 3}) == [0, 1, 2]
    assert await client.call(f"{uri}/count", {"to": 0}) == []
    assert [chunk async for chunk in client.stream(f"{uri}/add", {"a": 1}, returns=float)] == [1.0]
    assert await client.call(f"{uri}/total", {"numbers": iter(range(100)), "start": 1}) == 4951
    with pytest.raises(Problem) as raised:
        await client.call(f"{uri}/text", {"value": "x"}, returns=int)
    assert (raised.value.code, raised.value.extensions["value"]) == ("invalid-result", "x")


async def test_the_largest_reply_meets_no_library_limit(client_to, sample):
    client, uri = await client_to(sample)
    size = 16 * 2**20 - 2
    assert len(await client.call(f"{uri}/sized", {"size": size})) == size


async def test_a_message_over_the_server_s_limit_fails_alone(client_to, sample, probe):
    client, uri = await client_to(sample, {"max_message": 10_000})
    bystander = asyncio.create_task(client.call(f"{uri}/wait"))
    await until(lambda: probe.log)
    large, small = (client.call(f"{uri}/text", {"value": "x" * size}) for size in (20_000, 5))
    refused, result = await asyncio.gather(large, small, return_exceptions=True)
    assert (refused.code, result) == ("too-large", "xxxxx")
    probe.release.set()
    assert await bystander == "released"


@TWO_WAY
async def test_an_unread_stream_stalls_its_producer_and_no_other_call(client_to, sample, probe):
    client, uri = await client_to(sample, window=8)
    async with contextlib.aclosing(client.stream(f"{uri}/flood")) as chunks:
        assert (await anext(chunks))[0] == 0
        await until(lambda: probe.produced >= 9)
        assert await client.call(f"{uri}/add", {"a": 1}) == 1
        assert probe.produced <= 10
        assert [(await anext(chunks))[0] for _ in range(50)] == list(range(1, 51))
    await until(lambda: probe.log == ["cleaned up"])


async def test_input_can_depend_on_output(client_to, sample):
    client, uri = await client_to(sample)  # on https this takes the WebSocket at the same address
    waiting = asyncio.Queue()

    async def lines():
        yield "a"
        while len(line := await waiting.get()) < 3:
            yield line + "a"

    heard = []
    async for line in client.stream(f"{uri}/shout", inputs=lines()):
        heard.append(line)
        waiting.put_nowait(line)
    assert heard == ["A", "AA", "AAA"]


async def test_an_input_stream_that_breaks_is_not_taken_for_a_whole_one(client_to):
    seen = []

    async def total(numbers: AsyncIterator[int]) -> None:
        try:
            async for number in numbers:
                seen.append(number)
            seen.append("whole")
        finally:
            seen.append("ended")

    async def numbers():
        yield 1
        await until(lambda: seen)
        raise FileNotFoundError("numbers.txt")

    client, uri = await client_to(Agent("sample", skills=[total]))
    with pytest.raises(FileNotFoundError):
        await client.call(uri, inputs=numbers())
    await until(lambda: seen == [1, "ended"])


async def test_cancelling_the_caller_cancels_the_skill(client_to, sample, probe):
    client, uri = await client_to(sample)
    call = asyncio.create_task(client.call(f"{uri}/wait"))
    await until(lambda: probe.log)
    call.cancel()
    await until(lambda: probe.log == ["waiting", "cleaned up"])
    assert await client.call(f"{uri}/add", {"a": 1}) == 1


async def test_closing_the_client_ends_its_calls(client_to, sample, probe):
    client, uri = await client_to(sample)
    call = asyncio.create_task(client.call(f"{uri}/wait"))
    await until(lambda: probe.log)
    await client.aclose()
    with pytest.raises(Problem):
        await call
    await until(lambda: "cleaned up" in probe.log)
    with pytest.raises(Problem, match="closed"):
        await client.call(f"{uri}/add", {"a": 1})


async def test_a_refused_answer_is_asked_for_again(client_to, sample, binding):
    client, uri = await client_to(sample, transport=binding)  # held to https, it goes by way of a task
    asked = []

    def on_ask(question):
        asked.append((question.text, question.refusal and question.refusal.code))
        return Tone.FORMAL if question.refusal else "rude"

    assert await client.call(f"{uri}/greet", on_ask=on_ask) == "Good day"
    assert asked == [("Which tone?", None), ("Which tone?", "invalid-input")]
    with pytest.raises(Problem, match="invalid-input"):
        await client.call(f"{uri}/greet", on_ask=lambda question: "rude")
    with pytest.raises(Problem, match="input-required"):
        await client.call(f"{uri}/greet")
    await until(lambda: client.server.runtime.dispatcher.in_flight == 0)


@ONE_BINDING
async def test_concurrent_questions_keep_their_own_answers(client_to):
    async def both(ctx: Context) -> list[str]:
        return await asyncio.gather(ctx.ask("first", Literal["a"]), ctx.ask("second", Literal["b"]))

    answers = {"first": ["wrong", "a"], "second": ["b"]}
    client, uri = await client_to(Agent("sample", skills=[both]))
    assert await client.call(uri, on_ask=lambda question: answers[question.text].pop(0), timeout=20) == [
        "a",
        "b",
    ]


@ONE_BINDING
async def test_a_flood_of_progress_is_bounded_and_blocks_no_other_call(client_to):
    finished = asyncio.Event()

    async def busy(reports: int, ctx: Context) -> int:
        for done in range(reports):
            await ctx.progress(done)
        finished.set()
        return reports

    async def on_progress(progress):
        if not seen:
            await client.call(uri, {"reports": 0})
        seen.append(progress.done)

    seen = []
    client, uri = await client_to(Agent("sample", skills=[busy]))
    assert await client.call(uri, {"reports": 6000}, on_progress=on_progress) == 6000
    assert seen == sorted(seen) and seen[-1] == 5999


@pytest.mark.parametrize(
    ("binding", "calls", "connections"), [("https", 1, 1), ("wss", 100, 1), ("wss", 300, 3)]
)
async def test_connections_are_pooled_and_multiplexed(client_to, sample, probe, cords, calls, connections):
    client, uri = await client_to(sample, _guard=cords.guard)
    await client.resolve(f"{uri}/wait")
    before = len(cords.dialled)
    waiting = [asyncio.create_task(client.call(f"{uri}/wait")) for _ in range(calls)]
    await until(lambda: len(probe.log) == calls)
    probe.release.set()
    assert set(await asyncio.gather(*waiting)) == {"released"}
    assert await client.call(f"{uri}/count", {"to": 2}) == [0, 1]
    assert await client.call(f"{uri}/wait") == "released"
    assert len(cords.dialled) - before == connections


@pytest.mark.parametrize("binding", ["https", "wss", "grpc", "mqtt"])
async def test_each_connection_dials_the_address_that_the_guard_checked(client_to, sample, binding):
    """Only the stub knows the name. A guard that failed would dial nothing but the test's own server."""

    async def look_up(host, port):
        return ["127.0.0.1"]

    first, uri = await client_to(sample, {"allow_hosts": ["agents.test"]})
    descriptor = dict((await first.resolve(uri)).descriptor)
    descriptor["transport"] = {binding: descriptor["transport"][binding].replace("127.0.0.1", "agents.test")}

    guard = Guard(LOOPBACK, look_up)

    def pinned():
        return Client(ca=first.server.ca, _guard=guard, static={"agent://named": descriptor})

    async with pinned() as client:
        assert await client.call("agent://named/add", {"a": 1}) == 1
    async with pinned() as client:
        await client.resolve("agent://named/add")
        guard.networks = ()  # the check at resolution must not stand in for the one at dialling
        with pytest.raises(AddressRefused):
            await client.call("agent://named/add", {"a": 1})


@pytest.mark.parametrize("binding", ["https", "wss", "grpc"])
async def test_a_certificate_for_another_name_is_refused(client_to, sample, binding, make_client):
    async def look_up(host, port):
        return ["127.0.0.1"]

    first, uri = await client_to(sample)
    descriptor = dict((await first.resolve(uri)).descriptor)
    descriptor["transport"] = {binding: descriptor["transport"][binding].replace("127.0.0.1", "other.test")}
    client = await make_client(
        first.server, _guard=Guard(LOOPBACK, look_up), static={"agent://named": descriptor}
    )
    with pytest.raises(Problem, match=r"(?i)certificate|peer name|hostname") as raised:
        await client.call("agent://named/add", {"a": 1}, retries=0)
    assert (raised.value.code, raised.value.sent) == ("unreachable", False)


async def test_a_version_is_chosen_by_option_or_by_path(serve, make_client, binding, binding_settings):
    def versioned(version):
        def which() -> str:
            return version

        return Agent("sample", version=version, skills=[which])

    server = await serve([versioned("1.4.0"), versioned("2.0.0")], **binding_settings)
    client, uri = await make_client(server), address_of(server, binding=binding)
    calls = [client.call(uri), client.call(f"{uri}/which", version="1"), client.call(f"{uri}/v1/which")]
    assert await asyncio.gather(*calls) == ["2.0.0", "1.4.0", "1.4.0"]


async def test_what_cannot_be_sent_is_refused_by_its_cause(serve, make_client, sample, probe):
    server = await serve(sample)
    client, uri = await make_client(server, max_message=1000), address_of(server)
    for skill, params, options, cause in [
        ("echo", {"value": float("nan")}, {}, "NaN"),
        ("echo", {"value": object()}, {}, "cannot be sent as JSON"),
        ("echo", [1], {}, "by name"),
        ("echo", {"value": "x" * 1000}, {}, "larger than the limit"),
        ("echo", {}, {"meta": {"note": "a\r\nauthorization: b"}}, "line break"),
        ("echo", {}, {"meta": {"note": "é"}}, "ASCII"),
        ("echo", {}, {"meta": {"Host": "elsewhere"}}, "cannot be a name"),
        ("echo", {}, {"token": "a\nb"}, "line break"),
        ("total", {}, {}, "reads a stream"),
        ("total", {"numbers": iter([])}, {"inputs": []}, "one input stream"),
    ]:
        with pytest.raises(Problem, match=cause):
            await client.call(f"{uri}/{skill}", params, **options)
    with pytest.raises(NoTransport, match="not by mqtt"):
        await client.call(f"{uri}/echo", transport="mqtt")
    with pytest.raises(TypeError, match="Did you mean 'timeout'"):
        await client.call(f"{uri}/echo", timout=1)
    for wrong in ({"timeout": 0}, {"retries": -1}, {"transport": "smoke"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            Client(**wrong)


async def test_a_ca_file_is_read_as_people_save_it(serve, make_client, sample, tmp_path):
    server = await serve(sample)
    pem, file = Path(server.ca).read_text(), tmp_path / "saved"
    for content in (
        pem.replace("\n", "\r\n").encode("utf-8-sig"),
        pem.encode("utf-16"),
        ssl.PEM_cert_to_DER_cert(pem),
    ):
        file.write_bytes(content)
        client = await make_client(ca=file, transport="grpc")
        assert await client.call(f"{address_of(server)}/add", {"a": 1}) == 1
    file.write_text("not a certificate")
    for options, cause in [
        ({"ca": file}, "holds no PEM"),
        ({"ca": tmp_path / "no"}, "cannot be read"),
        ({"cert": file}, "not a PEM"),
    ]:
        with pytest.raises(SetupError, match=cause):
            Client(**options)
