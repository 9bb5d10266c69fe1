"""A queued task is listed in the index of its queue, whose name says whose turn it takes and what it needs.

So a worker chooses among any number of tasks by reading only the names and sizes of those indexes.
"""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

from agentserve.core.memory import cost_of

GROUP = "queued"
# The least that a task counts for in a worker's memory.
LEAST_MEMORY = 8 * 1024


class Account(NamedTuple):
    """Digests. Anonymous callers share one `caller`, and callers with no tenant one `tenant`."""

    tenant: str
    caller: str


class Demand(NamedTuple):
    """What decides whether a worker may start a task, apart from whose it is."""

    skill: str  # see `skill_key`
    version: str
    build: str  # of the server that last had the task
    declined: tuple[str, ...]  # builds that cannot run it
    depth: int  # how many tasks it descends from
    recursive: bool  # one of them has the same skill
    losses: int
    memory: int  # bytes


class Queue(NamedTuple):
    account: Account
    demand: Demand

    @property
    def name(self) -> str:
        (tenant, caller), (skill, version, build, declined, depth, recursive, losses, memory) = self
        code = f"{skill}/{version}/{build}/{','.join(declined)}"
        return f"{GROUP}/{tenant}/{caller}/{code}/{depth}/{recursive:d}/{losses}/{memory}"

    @classmethod
    def parse(cls, name: str) -> Queue:
        _, tenant, caller, skill, version, build, declined, *numbers = name.split("/")
        depth, recursive, losses, memory = map(int, numbers)
        builds = tuple(filter(None, declined.split(",")))
        demand = Demand(skill, version, build, builds, depth, bool(recursive), losses, memory)
        return cls(Account(tenant, caller), demand)


@functools.lru_cache(maxsize=4096)
def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest() if text else ""


def skill_key(agent: str, skill: str) -> str:
    return digest(f"{agent} {skill}")


def memory_for(parameters: bytes) -> int:
    """Rounded up to a power of two, so that there are few queues."""
    return max(LEAST_MEMORY, 1 << (cost_of(parameters) - 1).bit_length())
