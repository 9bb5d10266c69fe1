"""What the commands that reach an agent share: their options, the loopback rule, and their exit codes."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import ssl
import sys
from collections.abc import Coroutine, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar
from urllib.parse import urlsplit

import typer

from agentserve.client.consent import Consent, Grant
from agentserve.client.errors import ConsentRefused, DependencyError, InvalidUri, ResolutionError
from agentserve.client.guard import LOOPBACK, Guard
from agentserve.client.local import running_servers
from agentserve.client.trust import client_context
from agentserve.client.uris import AgentUri, did_web_url
from agentserve.core.problems import Problem, SetupError
from agentserve.security.hosts import is_loopback

if TYPE_CHECKING:
    from agentserve.client.resolver import Resolver

T = TypeVar("T")

REFUSED, USAGE, UNREACHABLE, INTERRUPTED = 1, 2, 3, 130
ORIGIN = "agentserve-cli"

Uri = Annotated[str, typer.Argument(help="agent://host/agent/skill", show_default=False)]
Ca = Annotated[
    Path | None,
    typer.Option("--ca", envvar="AGENTSERVE_CA", help="A certificate authority to trust as well."),
]
Token = Annotated[
    str | None,
    typer.Option("--token", envvar="AGENTSERVE_TOKEN", help="A bearer token for the URI's origin."),
]
AllowNetworks = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-networks",
        envvar="AGENTSERVE_ALLOW_NETWORKS",
        metavar="CIDR",
        help="Private networks that may be reached, also without TLS.",
    ),
]
AllowRedirects = Annotated[
    list[str] | None,
    typer.Option("--allow-redirects", metavar="HOST", help="Other domains that documents may redirect to."),
]
RequireSigned = Annotated[bool, typer.Option("--require-signed", help="Refuse an unsigned descriptor.")]
TrustedKeys = Annotated[
    list[str] | None,
    typer.Option(
        "--trusted-keys", metavar="KEY", help="A file or thumbprint of a key that must have signed."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


class Reach:
    """How to reach what the user typed. Loopback is allowed only when the user named it."""

    def __init__(
        self,
        uri: str,
        ca: Path | None = None,
        token: str | None = None,
        allow_networks: Iterable[str] | None = None,
    ) -> None:
        with _usage():
            self.uri = AgentUri.parse(uri.strip())
            self.ca = ca
            self.token = _token(token)
            self.allow_networks = _separated(allow_networks)
            host, port = self._typed()
            if is_loopback(host) and self.uri.binding not in ("unix", "local"):
                self.allow_networks += LOOPBACK
                self._meet_local_server(port)
            self.guard = Guard(self.allow_networks)
            if ca is not None:
                _ = self.ssl_context

    @cached_property
    def ssl_context(self) -> ssl.SSLContext:
        return client_context(self.ca)

    @property
    def consent(self) -> Consent:
        at_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
        return Consent(ORIGIN, _ask_at_terminal if at_terminal else None)

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}

    def resolver(self, allow_redirects: Iterable[str] | None = None, **options: Any) -> Resolver:
        from agentserve.client.resolver import Resolver

        with _usage():
            return Resolver(
                self.guard, lambda: self.ssl_context, allow_redirects=_separated(allow_redirects), **options
            )

    def _typed(self) -> tuple[str, int | None]:
        if self.uri.did is not None and self.uri.did.startswith("did:web:"):
            parts = urlsplit(did_web_url(self.uri.did))
            return parts.hostname or "", parts.port
        return self.uri.host, self.uri.port

    def _meet_local_server(self, port: int | None) -> None:
        """Take the CA, or the lack of TLS, from the note of the user's own server on that port."""
        with contextlib.suppress(SetupError):  # with no usable runtime folder there are no notes
            for server in running_servers():
                if scheme := server.scheme_on(port or 443):
                    self.ca = self.ca or (Path(server.ca) if server.ca else None)
                    if scheme == "http" and self.uri.binding is None and self.uri.did is None:
                        self.uri = replace(self.uri, binding="http")
                    return


def run(work: Coroutine[Any, Any, T], as_json: bool = False) -> T:
    """Run a command's work. A Problem goes to stderr, and ends the command with its exit code."""
    try:
        return asyncio.run(work)
    except Problem as problem:
        raise _failure(problem, as_json) from None
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def exit_code(problem: Problem) -> int:
    if isinstance(problem, InvalidUri):
        return USAGE
    if isinstance(problem, ConsentRefused | DependencyError):
        return REFUSED
    return UNREACHABLE if isinstance(problem, ResolutionError) or problem.code == "unreachable" else REFUSED


def printable(text: object) -> str:
    """A stranger's text, with whatever would steer a terminal shown as an escape."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
    encoding = sys.stdout.encoding or "ascii"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def print_json(value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False)
    joined = text.replace("\n", "")
    print(text if printable(joined) == joined else json.dumps(value, indent=2))


def _failure(problem: Problem, as_json: bool) -> typer.Exit:
    if as_json:
        print(json.dumps(problem.to_dict(), default=str), file=sys.stderr)
    else:
        print(f"error: {printable(problem)}", file=sys.stderr)
        listed = problem.extensions.get("errors")
        for fault in listed if isinstance(listed, list) else ():
            if isinstance(fault, dict):
                print(printable(f"  {fault.get('pointer') or '/'}: {fault.get('detail')}"), file=sys.stderr)
    return typer.Exit(exit_code(problem))


@contextlib.contextmanager
def _usage() -> Iterator[None]:
    try:
        yield
    except (InvalidUri, SetupError) as error:
        print(f"error: {printable(getattr(error, 'detail', error))}", file=sys.stderr)
        raise typer.Exit(USAGE) from None


def _separated(values: Iterable[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def _token(given: str | None) -> str | None:
    """One read from a file often brings a byte-order mark or a line end along."""
    token = (given or "").strip("\ufeff \t\r\n").removeprefix("Bearer ")
    if not (token.isascii() and token.isprintable()):
        raise SetupError("--token holds a character that a header cannot carry.")
    return token or None


async def _ask_at_terminal(grant: Grant) -> bool:
    print(f"{grant.question} [y/N] ", end="", file=sys.stderr, flush=True)
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)  # a blocking read would not let Ctrl-C through
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return os.read(sys.stdin.fileno(), 4096).strip().lower() in (b"y", b"yes")
