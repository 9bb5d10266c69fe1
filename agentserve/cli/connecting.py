"""The flags of every command that calls an agent, and the client that they make."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from agentserve.cli import reach as shared
from agentserve.cli.arguments import as_usage, pairs_of
from agentserve.cli.reach import Reach, run
from agentserve.client.client import Client
from agentserve.client.uris import AgentUri
from agentserve.core.problems import SetupError


def _connect(
    uri: shared.Uri,
    ca: shared.Ca = None,
    token: shared.Token = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="AGENTSERVE_API_KEY", help="An API key for the URI's origin.")
    ] = None,
    cert: Annotated[Path | None, typer.Option(help="A client certificate, as PEM.")] = None,
    key: Annotated[Path | None, typer.Option(help="Its key, if that is in another file.")] = None,
    broker: Annotated[
        list[str] | None,
        typer.Option(envvar="AGENTSERVE_BROKER", metavar="URL", help="An MQTT broker's URL with its login."),
    ] = None,
    allow_networks: shared.AllowNetworks = None,
    allow_redirects: shared.AllowRedirects = None,
    require_signed: shared.RequireSigned = False,
    trusted_keys: shared.TrustedKeys = None,
    transport: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="https, wss, grpc or mqtt; repeat to fall back.")
    ] = None,
    agent_version: Annotated[str | None, typer.Option(metavar="VERSION", help="Such as 2 or 2.1.0.")] = None,
    meta: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="What HTTP sends as a header.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Give up after this long.")] = None,
    retries: Annotated[int, typer.Option(min=0, help="Further tries, where they are safe.")] = 2,
) -> tuple[Client, AgentUri]:
    reach = Reach(uri, ca, token, allow_networks)
    with as_usage():
        if key is not None and cert is None:
            raise ValueError("--key needs --cert.")
        try:
            return Client(
                ca=reach.ca,
                cert=(cert, key) if cert and key else cert,
                allow_networks=reach.allow_networks,
                token=reach.token,
                api_key=api_key or None,
                brokers=broker or (),
                consent=reach.consent,
                allow_redirects=[host for listed in allow_redirects or () for host in listed.split(",")],
                require_signed=require_signed,
                trusted_keys=trusted_keys or None,
                transport=transport or None,
                version=agent_version,
                meta=pairs_of(meta, "--meta"),
                timeout=timeout,
                retries=retries,
            ), reach.uri
        except SetupError as error:
            raise ValueError(str(error)) from None


def with_client(work: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Makes a command of `work(client, uri, ...)`, which takes `as_json` among its own arguments."""
    uri, *flags = inspect.signature(_connect, eval_str=True).parameters.values()
    own = list(inspect.signature(work, eval_str=True).parameters.values())[2:]

    @functools.wraps(work)
    def command(**given: Any) -> None:
        client, parsed = _connect(**{entry.name: given.pop(entry.name) for entry in (uri, *flags)})

        async def connected() -> None:
            async with client:
                await work(client, parsed, **given)

        run(connected(), given["as_json"])

    command.__signature__ = inspect.Signature([uri, *own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {entry.name: entry.annotation for entry in (uri, *own, *flags)}
    return command
