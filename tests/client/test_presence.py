"""Devices' records, which anyone at a broker may have written."""

import json
import math

import pytest
from paho.mqtt.client import MQTTMessage

from agentserve.client.connectors import presence


def hear(records, name, **changes):
    """With no changes, the record is cleared."""
    message = MQTTMessage(topic=f"agents/-/devices/{name}".encode())
    if changes:
        record = {"online": True, "labels": {}, "agents": ["pump"], "instance": "one", "reply_prefix": "a/"}
        message.payload = json.dumps(record | changes).encode()
    assert records.notice(message)


@pytest.fixture
def records(monkeypatch):
    monkeypatch.setattr(presence, "LAST_WORDS_SECONDS", -1)
    return presence.DeviceRecords()


@pytest.mark.parametrize(
    ("grace", "lost"),
    [(3600, False), (10**400, True), (-(10**400), True), (math.inf, True), (math.nan, True), ("1", True)],
    ids=lambda value: str(value)[:5],
)
def test_only_a_real_time_keeps_the_calls_of_a_draining_device(records, grace, lost):
    hear(records, "p1", online=False, draining=grace)
    assert [record["device"] for record in records.serving("pump", None)] == ["p1"]
    assert records.has_lost("p1", "one", 0) == lost


def test_only_the_latest_of_the_removed_devices_are_remembered(records, monkeypatch):
    monkeypatch.setattr(presence, "_MOST_REMOVED", 2)
    hear(records, "back", online=True)
    hear(records, "back")
    hear(records, "back", online=True)
    for name in "abcde":
        hear(records, name, draining=0)
        hear(records, name)
    assert records.has_lost("e", "one", 0)
    held = {name for part in vars(records).values() if isinstance(part, dict) for name in part}
    assert held == records.reply_prefixes.keys() == {"back", "d", "e"}
