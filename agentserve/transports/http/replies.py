"""A call's last event as an HTTP response."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from urllib.parse import quote

from agentserve.core.calls import Call, Event
from agentserve.core.media import is_json
from agentserve.core.problems import Problem, with_error_object
from agentserve.transports.http.requests import HttpRequest

_JSON = (b"content-type", b"application/json")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_PRINTABLE = "".join(map(chr, range(32, 127)))
_FRAMING = ("content-length", "transfer-encoding")


async def reply(request: HttpRequest, call: Call, event: Event) -> None:
    if event.kind == "result" and not call.reply_meta and call.reply_type is None:
        if request.link is not None and request.link.send_result(request.scope, event.data):
            return
        headers = [_JSON, (b"content-length", b"%d" % len(event.data))]
        await request.send({"type": "http.response.start", "status": 200, "headers": headers})
        await request.send({"type": "http.response.body", "body": event.data})
        return
    status, extra = 200, {"content-type": "application/json", **call.reply_meta}
    if event.problem is not None:
        status = event.problem.status
        extra |= problem_headers(event.problem)
        # A skill's route is the `endpoint` of an operation in the agent's metadata record.
        if request.runs_skill and "error" not in event.problem.extensions:
            event = Event.error(with_error_object(event.problem))
    elif event.kind == "accepted":
        status = 202
        extra |= {"location": f"{request.base_url}/tasks/{event.value['id']}", "retry-after": "1"}
    elif call.reply_type is not None:
        await _reply_as(request, call, call.reply_type, event)
        return
    elif request.scope["method"] in ("GET", "HEAD") and _is_fresh(request.headers, extra):
        status = 304
    await respond(request, status, extra, event.data)


async def respond(request: HttpRequest, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
    prefix = ""
    if request.scope["type"] == "websocket":
        if "websocket.http.response" not in request.scope.get("extensions", {}):
            await request.send({"type": "websocket.close", "code": 1008})
            return
        prefix = "websocket."
    encoded = encode_headers(headers)
    if status in (204, 304):
        body = b""
    else:
        encoded.append((b"content-length", b"%d" % len(body)))
    await request.send({"type": f"{prefix}http.response.start", "status": status, "headers": encoded})
    await request.send({"type": f"{prefix}http.response.body", "body": body})


def encode_headers(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    """Values may hold users' text, which must not be able to end the header or the response."""
    encoded = []
    for given, value in headers.items():
        name, text = given.lower(), str(value)
        if _TOKEN.fullmatch(name) and name not in _FRAMING:
            if not (text.isascii() and text.isprintable()):
                text = quote(text, safe=_PRINTABLE, errors="replace")
            encoded.append((name.encode(), text.encode()))
    return encoded


async def _reply_as(request: HttpRequest, call: Call, media_type: str, event: Event) -> None:
    """A result that is text or bytes, sent as itself."""
    body = event.data
    if not is_json(media_type) and call.target is not None:
        if "contentEncoding" in call.target.signature.output.schema:
            body = base64.b64decode(event.value)
        else:
            body = event.value.encode()
            media_type += "" if "charset" in media_type else "; charset=utf-8"
    # A skill's HTML or SVG must not run with the rights of this origin.
    guarded = {"content-security-policy": "sandbox", "x-content-type-options": "nosniff"}
    await respond(
        request, 200, {"vary": "accept", **call.reply_meta, **guarded, "content-type": media_type}, body
    )


def refusal_headers(problem: Problem) -> dict[str, str]:
    headers = {name.lower(): value for name, value in problem.headers.items()}
    if "retry_after" in problem.extensions:
        headers.setdefault("retry-after", str(problem.extensions["retry_after"]))
    return headers | {"cache-control": "no-store"}


def problem_headers(problem: Problem) -> dict[str, str]:
    return refusal_headers(problem) | {"content-type": "application/problem+json"}


def _is_fresh(asked: Mapping[str, str], offered: Mapping[str, str]) -> bool:
    """RFC 9110, section 13.2.2: an entity tag, where one is sent, overrules the date."""
    if "if-none-match" in asked:
        tags = {tag.strip().removeprefix("W/") for tag in asked["if-none-match"].split(",")}
        return "etag" in offered and ("*" in tags or offered["etag"] in tags)
    try:
        return parsedate_to_datetime(offered["last-modified"]) <= parsedate_to_datetime(
            asked["if-modified-since"]
        )
    except (KeyError, ValueError, TypeError):
        return False
