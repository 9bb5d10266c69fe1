"""What needs no homeserver."""

import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentserve import Client, Problem, SetupError
from agentserve.core.values import jsontext
from agentserve.transports.matrix import events
from agentserve.transports.matrix.addresses import MatrixAccount, MatrixAddress
from tests.support.wires.http import http_client

URI = "agent+matrix://bot@agents.test/sample/add"


@pytest.fixture
def settings():
    """For a homeserver whose port is ours, and refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {
            "matrix": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "matrix_token": "syt_secret",
            "matrix_rooms": "!room",
            "matrix_senders": "@alice:agents.test",
        }


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"matrix_senders": ()}, "--matrix-senders, the users"),
        ({"matrix_rooms": ()}, "--matrix-rooms, the rooms"),
        ({"matrix_token": None}, "AGENTSERVE_MATRIX_TOKEN"),
        ({"matrix_token": "syt_secret\nmore"}, "one line"),
        ({"matrix_senders": "*"}, "@name:example.org"),
        ({"matrix_rooms": "lobby"}, "#alias"),
        ({"matrix_rooms": "#\udccd:agents.test"}, "#alias"),
        ({"matrix": "matrix.example.org"}, "looks like https://"),
    ],
)
async def test_a_wrong_setting_stops_start_up(serve, sample, settings, wrong, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        await serve(sample, **settings | wrong)
    assert "syt_secret" not in str(caught.value)


def test_an_account_keeps_its_token_to_itself():
    account = MatrixAccount("https://matrix.example.org/", "\ufeffsyt_secret\r\n")
    assert (account.token, "syt_secret" in repr(account)) == ("syt_secret", False)
    for url, cause in [("http://example.org", "needs https"), ("https://a:b@example.org", "no credentials")]:
        with pytest.raises(ValueError, match=cause):
            MatrixAccount(url, "syt_secret")


async def test_a_caller_without_an_account_is_told_how_to_give_one():
    async with Client() as client:
        with pytest.raises(Problem, match="AGENTSERVE_MATRIX_TOKEN"):
            await client.call(URI)


async def test_a_homeserver_that_is_down_stops_no_other_transport(serve, sample, settings, caplog):
    async with http_client(await serve(sample, **settings)) as web:
        assert (await web.post("/sample/add", json={"a": 1})).json() == 1
        assert "Matrix" in (await web.get("/readyz")).json()["checks"]["matrix"]
        assert "matrix" not in (await web.get("/sample/agent.json")).json()["transport"]
    assert "No connection to the Matrix homeserver" in caplog.text
    assert "syt_secret" not in caplog.text


def test_an_address_survives_its_url():
    address = MatrixAddress("@a/b=c+d:[::1]:8448", ("!x&y:example.org", "!z"))
    assert MatrixAddress.parse(address.url) == address
    with pytest.raises(ValueError, match="looks like matrix://"):
        MatrixAddress.parse("matrix://example.org/bot:other.org")


@given(st.lists(st.tuples(st.text(max_size=8), st.integers(0, 1200)), max_size=12))
def test_packed_events_fit_and_keep_every_line(parts):
    lines = [jsontext.dumps(text * times) + b"\n" for text, times in parts * 4]
    lines = [line for line in lines if events.size_in_event(line) <= events.MOST_FRAME_BYTES]
    packed = list(events.packed(lines))
    assert "".join(packed).encode() == b"".join(lines)
    for frames in packed:
        assert len(json.dumps(frames, ensure_ascii=False).encode()) - 2 <= events.MOST_FRAME_BYTES
