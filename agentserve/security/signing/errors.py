"""Kept apart, so that catching the error loads no cryptography."""

from __future__ import annotations

from typing import Literal

Reason = Literal["unsigned", "malformed", "unknown-key", "untrusted-key", "invalid"]


class SignatureError(Exception):
    """A document must not be trusted. The message says why, and `reason` says it for programs."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
