"""Ends a connection, on any event loop."""

from __future__ import annotations

import asyncio
import contextlib


def abort(transport: asyncio.WriteTransport) -> None:
    """In Debian 12's Python, 3.11.2, a TLS transport that was closed twice raises where later ones do nothing."""
    with contextlib.suppress(AttributeError):
        transport.abort()
