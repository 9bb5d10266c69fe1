"""What a fleet's devices say of themselves, as one connection has heard it."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import Any

from paho.mqtt.client import MQTTMessage

from agentserve.client.messages import Unreachable
from agentserve.core.devices import DEVICE_NAME
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.descriptors.reading.profiles import member
from agentserve.transports.mqtt import topics

# A device's Will and its last events travel on two connections, so either may come first.
LAST_WORDS_SECONDS = 2.0
_MOST_REMOVED = 1024
_ABOVE = topics.EVERY_DEVICE.removesuffix("+")
_MEMBERS = {"online": bool, "labels": dict, "agents": list, "instance": str}

DeviceRecord = dict[str, Any]


class DeviceRecords:
    def __init__(self) -> None:
        self.by_name: dict[str, DeviceRecord] = {}
        self.reply_prefixes: dict[str, str] = {}
        self.retained = 0  # how many stored messages have come
        self._running: dict[str, tuple[object, float]] = {}  # the instance or None, and since when
        self._draining: dict[str, tuple[object, float]] = {}  # the instance, and until when at most
        self._removed: dict[str, None] = {}  # oldest first

    def notice(self, message: MQTTMessage) -> bool:
        """Whether it is on a device's topic. That names the device, since a broker's rules can vouch for it."""
        name = message.topic.removeprefix(_ABOVE)
        if not message.topic.startswith(_ABOVE) or "/" in name:
            return False
        self.retained += bool(message.retain)
        said = jsontext.object_in(bytes(message.payload)) or {}
        if DEVICE_NAME.fullmatch(name) and _is_record(said):
            self.by_name[name] = {"device": name} | {key: said[key] for key in _MEMBERS}
            self.reply_prefixes[name] = member(said, "reply_prefix", str)
            self._removed.pop(name, None)
        elif self.by_name.pop(name, None) is None:
            return True
        else:
            self._note_removal(name)
        if isinstance(grace := said.get("draining"), int | float) and abs(grace) < 2**53:
            self._draining[name] = said.get("instance"), monotonic() + grace
        instance = said.get("instance") if said.get("online") else None
        if name not in self._running or self._running[name][0] != instance:
            self._running[name] = instance, monotonic()
        return True

    def _note_removal(self, name: str) -> None:
        """A call may still have to learn that its device has gone. But names come and go without end."""
        self._removed[name] = None
        if len(self._removed) > _MOST_REMOVED:
            oldest = next(iter(self._removed))
            for known in (self._removed, self.reply_prefixes, self._running, self._draining):
                known.pop(oldest, None)

    def serving(self, agent: str, labels: Mapping[str, str] | None) -> list[DeviceRecord]:
        """By name."""
        wanted = (labels or {}).items()
        records = (self.by_name[name] for name in sorted(self.by_name))
        return [one for one in records if agent in one["agents"] and wanted <= one["labels"].items()]

    def is_online(self, name: str) -> bool:
        return name in self.by_name and self.by_name[name]["online"]

    def has_lost(self, name: str, instance: object, heard: float) -> bool:
        """Whether that process of the device has gone, and nothing more is to be expected of it."""
        running, since = self._running.get(name, (instance, 0.0))
        draining, until = self._draining.get(name, (None, 0.0))
        if draining == instance:  # its calls go on, also beside the next process
            since = max(since, until)
        return running != instance and monotonic() - max(since, heard) > LAST_WORDS_SECONDS


def _is_record(said: DeviceRecord) -> bool:
    return all(type(said.get(name)) is kind for name, kind in _MEMBERS.items())


def unreachable(device: str, what: str, sent: bool = False) -> Unreachable:
    problem = Unreachable(f"The device {device} {what}", sent)
    problem.extensions["device"] = device
    return problem


def not_found(device: str, what: str) -> Problem:
    return Problem(404, f"The device {device} {what}", code="device-not-found", device=device)
