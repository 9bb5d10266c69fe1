"""Rate counters. They are kept beside a store's records, since an increment per call is not worth a flush."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from limits import RateLimitItem


class Claim(NamedTuple):
    item: RateLimitItem
    key: str


class Usage(NamedTuple):
    used: int
    seconds_left: float


class Counters(Protocol):
    async def take(self, claims: list[Claim], spend: bool) -> tuple[bool, list[Usage]]:
        """Whether every claim has room. If so, and with `spend`, each is counted."""

    async def close(self) -> None: ...
