"""`agentserve health`."""

from __future__ import annotations

import http.client
import ssl
import sys
from urllib.parse import urlsplit

import typer

from agentserve.client.resolving.local import running_servers
from agentserve.security.hosts import is_wildcard

_SECONDS = 4


def command() -> None:
    """Exit with 0 if this user's newest server answers, whatever its port and TLS: a container's health check."""
    servers = running_servers()
    failure = _failure(servers[0].addresses["http"] or "") if servers else "no server is running"
    if failure:
        print(f"unhealthy: {failure}", file=sys.stderr)
        raise typer.Exit(1)
    print("ok")


def _failure(url: str) -> str | None:
    address = urlsplit(url)
    host = "localhost" if is_wildcard(address.hostname or "") else address.hostname or ""
    connection = http.client.HTTPConnection(host, address.port, _SECONDS)
    if address.scheme == "https":
        # Its certificate is for its outside name, and nothing is sent or believed beyond "alive".
        unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, address.port, timeout=_SECONDS, context=unchecked)
    try:
        connection.connect()
    except OSError as error:
        return str(error)
    try:
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        # With --client-ca it hangs up on us, but only a running loop gets as far as a handshake.
        return None if address.scheme == "https" and not isinstance(error, TimeoutError) else str(error)
    finally:
        connection.close()
    return None if status == 200 else f"/healthz answered {status}"
