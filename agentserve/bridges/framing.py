"""What the bridges share on HTTP: their routes, and a JSON body."""

from __future__ import annotations

from agentserve.core import media
from agentserve.core.context import Resources
from agentserve.core.problems import Problem, quoted
from agentserve.transports.http.app import Endpoint, HttpApp
from agentserve.transports.http.requests import HttpRequest


def mount(app: HttpApp, base: str, endpoint: Endpoint) -> None:
    """Serve `base` and all under it."""
    for path in (base, base + "/{rest:path}"):
        app.route(path, endpoint, ("GET", "POST", "DELETE"))


async def json_body(request: HttpRequest, resources: Resources, weight: int = 1) -> bytes:
    body, headers = await request.body(resources, weight=weight), request.headers
    declared = headers.get("content-type", media.JSON).partition(";")[0].strip().lower()
    if body and not media.is_json(declared):
        detail = f"Send the body as {media.JSON}; this one is {quoted(declared)}."
        raise Problem.of("unsupported-media-type", detail)
    return body
