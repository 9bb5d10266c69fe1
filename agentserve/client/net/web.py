"""One HTTP request that is not a call, limited in time and size."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from agentserve.client.messages import Unreachable, bad_reply
from agentserve.client.resolution import origin_of

if TYPE_CHECKING:
    import httpx2


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


async def request(
    http: httpx2.AsyncClient,
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes | None,
    timeout: float,
    limit: int,
) -> Reply:
    """Raises TimeoutError or a Problem. httpx2's own timeouts are for each read, which a trickle outlasts."""
    import httpx2

    sent, content = {**headers, "accept-encoding": "identity"}, bytearray()
    try:
        async with (
            asyncio.timeout(timeout),
            http.stream(method, url, headers=sent, content=body, timeout=None) as response,
        ):
            async for data in response.aiter_raw():
                content += data
                if len(content) > limit:
                    raise bad_reply(f"The answer from {origin_of(url)} is larger than {limit} bytes.")
    except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError, UnicodeError) as error:
        hidden = isinstance(error, httpx2.LocalProtocolError | UnicodeError)  # its text may quote a token
        raise Unreachable.dialling(origin_of(url), "a header cannot be sent" if hidden else error) from None
    return Reply(response.status_code, response.headers, bytes(content))
