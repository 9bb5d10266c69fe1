"""Serves the console's files."""

from __future__ import annotations

from importlib import resources

from agentserve.core.problems import Problem, quoted
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.replies import respond
from agentserve.transports.http.requests import HttpRequest

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
# Trusted Types makes the browser itself refuse any string that would be parsed as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)


def add_console_routes(app: HttpApp, development_ca: bool) -> None:
    files = {file.name: file.read_bytes() for file in (resources.files(__package__) / "static").iterdir()}
    page = files.pop("index.html").replace(b"{ca}", b"development" if development_ca else b"")

    async def console(request: HttpRequest) -> None:
        # Relative, so that the page works through a proxy's prefix and beside it, as on a forwarded port.
        root = "../" * (len(request.path) - len(request.path.rstrip("/"))) + "."
        await _send(request, "html", page.replace(b"{base}", root.encode()))

    async def asset(request: HttpRequest) -> None:
        name = request.scope["path_params"]["name"]
        if name not in files:
            raise Problem.of("not-found", f"The console has no file {quoted(name)}.")
        await _send(request, name.rpartition(".")[2], files[name])

    app.route("/console", console)
    app.route("/-/console/{name}", asset)


async def _send(request: HttpRequest, kind: str, body: bytes) -> None:
    headers = {
        "content-type": f"{_TYPES[kind]}; charset=utf-8",
        "content-security-policy": _POLICY,
        "x-content-type-options": "nosniff",
        "referrer-policy": "same-origin",
        "cache-control": "no-cache",
    }
    await respond(request, 200, headers, body)
