"""A message on its way to the broker."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from paho.mqtt.properties import Properties, VariableByteIntegers

_MESSAGE_EXPIRY, _RESPONSE_TOPIC, _CORRELATION_DATA, _USER_PROPERTY = 0x02, 0x08, 0x09, 0x26


class MqttMessage:
    """`refused` is told why, if the broker will not take it."""

    __slots__ = ("attempts", "payload", "properties", "qos", "refused", "retain", "size", "topic")

    def __init__(
        self,
        topic: str,
        payload: bytes,
        qos: int,
        refused: Callable[[MqttMessage, Refusal], None],
        properties: bytes = b"",
        retain: bool = False,
    ) -> None:
        self.topic = topic
        self.payload = payload
        self.qos = qos
        self.refused = refused
        self.properties = _Packed(properties)
        self.retain = retain
        self.attempts = 0
        rest = 2 + len(topic.encode()) + 2 * qos + len(self.properties.pack()) + len(payload)
        self.size = 1 + (rest.bit_length() + 6) // 7 + rest  # of the whole packet


class Refusal(NamedTuple):
    reason: str
    too_large: bool = False


class _Packed(Properties):
    """paho's own class takes longer to build and pack than the rest of a call takes to run."""

    def __init__(self, packed: bytes) -> None:
        vars(self)["_packed"] = VariableByteIntegers.encode(len(packed)) + packed  # type: ignore[no-untyped-call]

    def pack(self) -> bytes:
        packed: bytes = vars(self)["_packed"]
        return packed


def response_topic(topic: str) -> bytes:
    return bytes([_RESPONSE_TOPIC]) + _sized(topic.encode())


def correlation_data(data: bytes) -> bytes:
    return bytes([_CORRELATION_DATA]) + _sized(data)


def user_property(name: str, value: str) -> bytes:
    return bytes([_USER_PROPERTY]) + _sized(name.encode()) + _sized(value.encode())


def message_expiry(seconds: int) -> bytes:
    return struct.pack("!BI", _MESSAGE_EXPIRY, seconds)


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data
