"""Reads an HTTP refusal, whether it comes from an agent or from a proxy in front of one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime

from agentserve.client.messages import bad_reply
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext


def problem_of(status: int, headers: Mapping[str, str], body: bytes) -> Problem:
    if not 400 <= status <= 599:
        place = f" to {quoted(headers['location'])}" if "location" in headers else ""
        return bad_reply(f"The agent answered with HTTP {status}{place}. A call follows no redirect.")
    document = jsontext.object_in(body) or {}
    if not document.keys() & {"type", "title", "detail"}:
        text = body[:200].decode(errors="replace").strip()
        document = {"detail": f"The server answered HTTP {status}" + (f": {quoted(text)}" if text else ".")}
    problem = Problem.from_dict({**document, "status": status})
    problem.headers = dict(headers)
    return problem


def retry_after(text: object) -> float | None:
    """Seconds to wait, from a number or an HTTP date."""
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, float(str(text)))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(str(text)).timestamp() - time.time())
    return None
