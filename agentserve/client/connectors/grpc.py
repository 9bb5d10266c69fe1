"""gRPC: many calls on one `Session` stream."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Any

import grpc

from agentserve.client.connectors.dialling import Dialling
from agentserve.client.connectors.multiplexer import Multiplexer
from agentserve.client.connectors.sessions import FrameChannel, SessionPool
from agentserve.client.messages import Connector, Update, bad_reply
from agentserve.client.net.guard import NEXT_ADDRESS_AFTER
from agentserve.client.net.trust import certificate_files, trusted_authorities
from agentserve.client.resolution import Endpoint
from agentserve.core.frames.encoding import Frame
from agentserve.core.problems import Problem
from agentserve.security.hosts import authority
from agentserve.transports.grpc import codec, statuses

_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN)


def connector(endpoint: Endpoint, dialling: Dialling) -> Connector:
    async def dial() -> _GrpcLink:
        # gRPC dials for itself, so it is given the checked address, and the name only to verify.
        *others, last = await dialling.guard.check(endpoint.host, endpoint.port, plain=endpoint.plain)
        for address in others:
            try:
                async with asyncio.timeout(NEXT_ADDRESS_AFTER):
                    return await _connect(address, endpoint, dialling)
            except OSError as error:
                if "handshake" in str(error).lower():  # it is the right server, and this is the real cause
                    raise
        return await _connect(last, endpoint, dialling)

    return SessionPool(endpoint.url, dial, dialling.connect_timeout)


async def _connect(address: str, endpoint: Endpoint, dialling: Dialling) -> _GrpcLink:
    target = f"{'ipv6' if ':' in address else 'ipv4'}:{authority(address, endpoint.port)}"
    options = [
        ("grpc.default_authority", authority(endpoint.host.encode("idna").decode(), endpoint.port)),
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_retries", 0),
        ("grpc.max_receive_message_length", dialling.max_frame),
        # By default gRPC sends no pings, and then only two while a call is silent.
        ("grpc.keepalive_time_ms", int(dialling.ping_interval * 1000)),
        ("grpc.keepalive_timeout_ms", int(dialling.ping_timeout * 1000)),
        ("grpc.http2.ping_timeout_ms", int(dialling.ping_timeout * 1000)),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if endpoint.plain:
        channel = grpc.aio.insecure_channel(target, options)
    else:
        channel = grpc.aio.secure_channel(target, _credentials(dialling), options)
    try:
        link = _GrpcLink(channel)
        state = channel.get_state(try_to_connect=True)
        while state not in (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE):
            await channel.wait_for_state_change(state)
            state = channel.get_state(try_to_connect=True)
        if state is not grpc.ChannelConnectivity.READY:
            raise ConnectionError(await link.stream.details())
    except BaseException:
        await channel.close()
        raise
    return link


def _is_lost(error: grpc.aio.AioRpcError) -> bool:
    """A bare INTERNAL is the library's own: a proxy has reset the stream, or a write has met its end."""
    bare = all(key != statuses.DETAILS_KEY for key, _ in error.trailing_metadata() or ())
    return error.code() in _LOST or (bare and error.code() is grpc.StatusCode.INTERNAL)


def _credentials(dialling: Dialling) -> grpc.ChannelCredentials:
    roots = trusted_authorities(dialling.ca)
    chain, key = (
        (Path(file).read_bytes() for file in certificate_files(dialling.cert))
        if dialling.cert
        else (None, None)
    )
    return grpc.ssl_channel_credentials(roots.encode() or None, key, chain)


class _GrpcLink(FrameChannel[bytes]):
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self.stream: Any = channel.stream_stream(codec.SESSION)()

    def encode(self, frame: Frame) -> tuple[bytes, int]:
        message = codec.encode_requests(frame)
        return message, len(message)

    async def write(self, items: list[bytes]) -> None:
        try:
            for message in codec.batches(items):
                await self.stream.write(message)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError) as error:
            raise ConnectionResetError("the stream ended") from error

    async def read(self, calls: Multiplexer) -> None:
        try:
            while (message := await self.stream.read()) is not grpc.aio.EOF:
                try:
                    updates = [
                        (call_id, Update.from_event(event)) for call_id, event in codec.decode_events(message)
                    ]
                except Problem as problem:
                    raise bad_reply(f"The agent's reply cannot be read. {problem.detail}") from None
                for call_id, update in updates:
                    await calls.receive(call_id, update)
        except grpc.aio.AioRpcError as error:
            if _is_lost(error):
                raise ConnectionResetError(error.details()) from error
            raise statuses.problem_of(error.code().name, error.details(), error.trailing_metadata()) from None

    async def close(self) -> None:
        await self._channel.close()
