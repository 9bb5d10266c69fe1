"""Each private part of aiomqtt and paho that the connection relies on, so that an upgrade fails here."""

import asyncio
import socket
import threading
from time import monotonic

import pytest

from agentserve.transports.brokered import BrokerError
from agentserve.transports.mqtt import connection as module
from agentserve.transports.mqtt.brokers import Broker
from agentserve.transports.mqtt.connection import BrokerConnection
from agentserve.transports.mqtt.messages import MqttMessage, user_property
from tests.support.waiting import until

ACCEPTED = "20 03 0000 00"
DISCONNECT_WITH_WILL = (0xE0, b"\x04")


class Peer:
    """The broker's end of a connection, which says only what a test tells it to."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def say(self, packets):
        self.writer.write(bytes.fromhex(packets) if isinstance(packets, str) else packets)

    async def hear(self):
        kind, size = await self.reader.readexactly(2)  # each packet here is under 128 bytes
        return kind, await self.reader.readexactly(size)


def publish(payload, packet_id=None, properties=b""):
    number = b"" if packet_id is None else packet_id.to_bytes(2)
    body = b"\x00\x01t" + number + bytes([len(properties)]) + properties + payload
    return bytes([0x32 if number else 0x30, len(body)]) + body


def message(payload=b"", qos=1, refusals=None):
    return MqttMessage("t", payload, qos, lambda _, refusal: refusals.append(refusal))


@pytest.fixture
async def broker(stack):
    """Gives its address, and a queue of its connections."""
    peers = asyncio.Queue()

    def accept(reader, writer):
        stack.callback(writer.transport.abort)
        peers.put_nowait(Peer(reader, writer))

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    stack.callback(server.close)
    return Broker(*server.sockets[0].getsockname()), peers


@pytest.fixture
def connect(stack, broker):
    async def connect(connack=ACCEPTED, opened=None):
        connection = BrokerConnection(broker[0], None, "me", 1000)
        stack.callback(connection.close)
        connecting = asyncio.create_task(connection.connect(opened))
        peer = await broker[1].get()
        assert (await peer.hear())[0] == 0x10
        peer.say(connack) if connack else peer.writer.close()
        await connecting
        return connection, peer

    return connect


async def test_on_connect_gives_the_brokers_limits(connect):
    connection, _ = await connect("20 0b 0000 08 21 0001 27 00000400")
    assert connection.largest_packet == 1024
    connection.send(message())
    assert (connection.has_room(0), connection.has_room(1)) == (True, False)


async def test_connected_fails_with_the_brokers_reason(connect):
    with pytest.raises(BrokerError, match="Server busy"):
        await connect("20 03 0089 00")


async def test_create_socket_connection_takes_a_socket_that_is_open(connect, broker):
    opened = socket.create_connection((broker[0].host, broker[0].port))
    connection, _ = await connect(opened=opened)
    assert connection._client.socket() is opened


async def test_client_connect_that_is_abandoned_hangs_up_afterwards(broker, monkeypatch):
    connection, go = BrokerConnection(broker[0], None, "me", 1000), threading.Event()
    dial = connection._client_connect
    monkeypatch.setattr(connection, "_client_connect", lambda: go.wait() and dial())
    connecting = asyncio.create_task(connection.connect())
    await asyncio.sleep(0)
    connecting.cancel()
    await asyncio.wait([connecting])
    connection.close()
    go.set()
    peer = await broker[1].get()
    assert [(await peer.hear())[0], await peer.hear()] == [0x10, DISCONNECT_WITH_WILL]
    assert await peer.reader.read() == b""


async def test_on_message_gives_the_time_and_leaves_the_acknowledgement_to_us(connect):
    connection, peer = await connect()
    before = monotonic()
    peer.say(publish(b"a", 1) + publish(b"b", 2))
    first, second = await connection.receive(), await connection.receive()
    assert before <= first.timestamp <= monotonic()
    connection.acknowledge(second)
    assert await peer.hear() == (0x40, b"\x00\x02")


async def test_handle_publish_passes_over_properties_that_paho_cannot_read(connect):
    connection, peer = await connect()
    peer.say(publish(b"bad", 7, user_property("note", "\ufeff")) + publish(b"good"))
    assert (await connection.receive()).payload == b"good"
    assert await peer.hear() == (0x40, b"\x00\x07")


async def test_on_publish_gives_the_reason_code(connect):
    (connection, peer), refusals = await connect(), []
    connection.send(message(refusals=refusals))
    assert await peer.hear() == (0x32, b"\x00\x01t\x00\x01\x00")
    peer.say("40 03 0001 87")
    await until(lambda: connection.idle)
    assert [refusal.reason for refusal in refusals] == ["it said 'Not authorized'"]


async def test_loop_read_pauses_and_on_socket_open_resumes_without_loss(connect):
    connection, peer = await connect()
    tasks, payloads = len(asyncio.all_tasks()), [b"%d" % number for number in range(5000)]
    peer.say(b"".join(map(publish, payloads)))
    await until(connection._inbox_is_full)
    for _ in range(100):  # turns in which it would read on
        await asyncio.sleep(0)
    assert len(connection._inbox) == module._INBOX_MESSAGES
    assert [(await connection.receive()).payload for _ in payloads] == payloads
    await until(lambda: len(asyncio.all_tasks()) == tasks)


async def test_misc_loop_pings_and_gives_up_on_a_silent_broker(connect, monkeypatch):
    monkeypatch.setattr(module, "_KEEPALIVE", 1)
    connection, peer = await connect()
    assert await peer.hear() == (0xC0, b"")
    with pytest.raises(BrokerError, match="closed the connection"):
        await connection.receive()


async def test_on_socket_unregister_write_gives_room_once_the_broker_has_read(connect):
    connection, peer = await connect()
    connection.send(large := message(bytes(16_000_000), qos=0))
    await peer.reader.readexactly(1)
    assert not connection.has_room(0)
    await peer.reader.readexactly(large.size - 1)
    await connection.wait_for_room(0)
    assert connection.idle


async def test_sock_close_lets_go_of_a_broker_that_does_not_read(connect):
    tasks = asyncio.all_tasks()
    connection, _ = await connect()
    ours = connection._client.socket()
    connection.send(message(bytes(16_000_000), qos=0))
    connection.close()
    assert ours.fileno() == -1
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == tasks


async def test_loop_watches_no_descriptor_after_it_is_closed(connect, caplog):
    connection, peer = await connect()
    descriptor = connection._client.socket().fileno()
    connection.send(message(qos=0))
    connection.close()
    assert [(await peer.hear())[0], await peer.hear()] == [0x30, DISCONNECT_WITH_WILL]
    assert not asyncio.get_running_loop().remove_writer(descriptor)
    assert not caplog.records


async def test_on_socket_close_ends_a_wait_for_the_connack(connect, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE", 3600)
    with pytest.raises(BrokerError, match="closed the connection"):
        await connect(None)


@pytest.mark.parametrize("ask", [BrokerConnection.subscribe_all, BrokerConnection.unsubscribe_all])
async def test_on_disconnect_gives_its_reason_to_a_request_now_and_later(connect, monkeypatch, ask):
    monkeypatch.setattr(module, "_PATIENCE", 3600)
    connection, peer = await connect()
    asking = asyncio.create_task(ask(connection, ["a", "b"]))
    await peer.hear()
    peer.say("e0 02 97 00")
    for request in (asking, ask(connection, ["c", "d"])):
        with pytest.raises(BrokerError, match="Quota exceeded"):
            await request


async def test_logger_is_silent_about_an_answer_that_comes_too_late(connect, monkeypatch, caplog):
    connection, peer = await connect()
    monkeypatch.setattr(module, "_PATIENCE", 0.01)
    with pytest.raises(BrokerError, match="no answer"):
        await connection.subscribe_all(["a"])
    peer.say(bytes.fromhex("90 04 0001 00 01") + publish(b"next"))
    assert (await connection.receive()).payload == b"next"
    assert not caplog.records


async def test_disconnected_holds_what_paho_raises(connect, monkeypatch):
    connection, peer = await connect()
    monkeypatch.setattr(connection._client, "_packet_handle", lambda: [][0])
    peer.say(publish(b"a"))
    with pytest.raises(BrokerError, match=r"not MQTT 5 \(IndexError"):
        await connection.receive()
    assert await peer.hear() == DISCONNECT_WITH_WILL


async def test_properties_go_out_as_they_were_packed_and_come_in_as_attributes(connect):
    connection, peer = await connect()
    packet = publish(b"a", properties=user_property("note", "x"))
    connection.send(sent := MqttMessage("t", b"a", 0, print, user_property("note", "x")))
    assert await peer.reader.readexactly(sent.size) == packet
    peer.say(packet)
    assert vars((await connection.receive()).properties)["UserProperty"] == [("note", "x")]
