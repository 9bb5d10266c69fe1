"""What a supervisor has claimed for one of its workers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Shared:
    index: int  # from 0; a restarted worker keeps it
    folder: str  # private to this run, for what workers tell each other
    http_descriptor: int
    unix_descriptor: int | None
    grpc_port: int  # to be bound with SO_REUSEPORT
