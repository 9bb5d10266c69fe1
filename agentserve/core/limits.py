"""The bounds that hold on every transport."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    max_message: int = 16 * 1024 * 1024
    max_depth: int = 128
    max_connection_calls: int = 256
    max_calls: int = 10_000
    timeout: float = 300.0
    stall_timeout: float = 60.0
    heartbeat: float = 15.0
    threads: int = 40
    input_queue: int = 64
