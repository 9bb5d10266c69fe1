"""The httpx response in an exception, which handlers read for its `Retry-After` or its body."""

from __future__ import annotations

import importlib
import re
from typing import Any

_LIBRARIES = ("httpx", "httpx2")
# Rate limits are counted in "tokens", and a redirect's address may be signed.
_SENSITIVE = re.compile("auth|cookie|key|location|password|secret|session|token(?!s)")


def dump_response(response: Any) -> tuple[Any, ...] | None:
    """What `load_response` takes after the request; None for anything else. Raises if it is unread."""
    kind = type(response)
    if (library := kind.__module__) not in _LIBRARIES or kind.__name__ != "Response":
        return None
    headers = [pair for pair in response.headers.multi_items() if not _SENSITIVE.search(pair[0])]
    wording = {"http_version": response.http_version, "reason_phrase": response.reason_phrase}
    return library, response.status_code, headers, response.content, response.encoding, wording


def load_response(
    request: Any, library: str, status: int, headers: Any, content: bytes, encoding: str, wording: Any
) -> Any:
    httpx = importlib.import_module(_LIBRARIES[_LIBRARIES.index(library)])
    extensions = {name: text.encode() for name, text in wording.items()}
    response = httpx.Response(status, content=content, request=request, extensions=extensions)
    # Only now, since the content has been unpacked already.
    response.headers, response.encoding = httpx.Headers(headers, "utf-8"), encoding
    return response
