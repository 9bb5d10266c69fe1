"""agent:// URIs (draft-narvaneni-agent-uri-03, section 4)."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from agentserve.client.errors import InvalidUri
from agentserve.core.problems import quoted

_URI = re.compile(
    r"agent(?:\+(?P<binding>[a-z][a-z0-9-]*))?://(?P<authority>[^/?#]*)(?P<path>[^?#]*)"
    r"(?:\?(?P<query>[^#]*))?(?:#(?P<fragment>.*))?",
    re.IGNORECASE | re.ASCII | re.DOTALL,
)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<literal>[^\]]*)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]*))?")
_DID = re.compile(r"did:[a-z0-9]+:(?:[\w.:-]|%[0-9A-Fa-f]{2})*(?:[\w.-]|%[0-9A-Fa-f]{2})", re.ASCII)
# Letters beyond ASCII pass, as in an IRI, and are encoded on the way out.
_STRAY = re.compile(r"[^\w\-.~!$&'()*+,;=:@/?%\xa0-\ud7ff\ue000-\U0010ffff]|%(?![0-9A-Fa-f]{2})", re.ASCII)
_NOT_IN_A_HOST = re.compile(r"[\x00-\x20\x7f/?#@:\[\]\\%]")
_SUB_DELIMS = "!$&'()*+,;="
# Other protocols' bindings. One that names no HTTP scheme has TLS, unless the guard allows a port that lacks it.
_PROTOCOLS = {name + web: name for name in ("mcp", "a2a") for web in ("", "-https", "-http")}


@dataclass(frozen=True, slots=True)
class AgentUri:
    """Every part but `userinfo` is held decoded. A URI has a `host` or a `did`, never both."""

    host: str = ""
    """In lower case. An IPv6 address has no brackets."""
    port: int | None = None
    """None unless the URI gives one."""
    segments: tuple[str, ...] = ()
    """Those of the path. A trailing slash leaves an empty one."""
    query: tuple[tuple[str, str], ...] = ()
    """Each name with its value, in order."""
    fragment: str | None = None
    """What follows `#`."""
    binding: str | None = None
    """What follows `agent+` in the scheme, such as `wss`."""
    did: str | None = None
    """The DID that stands in for a host."""
    userinfo: str | None = field(default=None, repr=False)
    """What comes before `@`. It may hold a broker's password."""

    @staticmethod
    def parse(text: str | AgentUri) -> AgentUri:
        """Read the text. Raises InvalidUri, which is also a ValueError, naming the fault."""
        if isinstance(text, AgentUri):
            return text
        if not isinstance(text, str):
            raise InvalidUri(f"An agent URI is text, not {type(text).__name__}.")
        return _remembered(text) if len(text) <= 512 else _parse(text)

    @property
    def scheme(self) -> str:
        """`agent`, or `agent+BINDING`."""
        return f"agent+{self.binding}" if self.binding else "agent"

    @property
    def protocol(self) -> str | None:
        """`mcp` or `a2a`, for a URI whose path is that protocol's own, and whose query may name a `skill`."""
        return _PROTOCOLS.get(self.binding or "")

    @property
    def authority(self) -> str:
        """The canonical form, without user information."""
        if self.did is not None:
            return quote(self.did, safe="")
        host = f"[{self.host}]" if ":" in self.host else quote(self.host, safe=_SUB_DELIMS)
        return host if self.port is None else f"{host}:{self.port}"

    @property
    def path(self) -> str:
        """The segments, percent-encoded, each after a slash."""
        return "".join("/" + quote(segment, safe=_SUB_DELIMS + ":@") for segment in self.segments)

    def __str__(self) -> str:
        user = "" if self.userinfo is None else self.userinfo + "@"
        query = "&".join("=".join(quote(side, safe="/:@,") for side in pair) for pair in self.query)
        fragment = "" if self.fragment is None else "#" + quote(self.fragment, safe=_SUB_DELIMS + ":@/?")
        return f"{self.scheme}://{user}{self.authority}{self.path}{query and '?' + query}{fragment}"


def _parse(text: str) -> AgentUri:
    try:
        return _read(text)
    except UnicodeDecodeError:
        fault = "its percent-encoded bytes are not UTF-8"
    except ValueError as error:
        fault = str(error)
    shown = re.sub(r"(?<=//)[^/]*@", "...@", text, count=1)  # a password stays out of logs
    raise InvalidUri(f"{quoted(shown)} is not an agent URI: {fault}.")


_remembered = lru_cache(maxsize=1024)(_parse)


def _read(text: str) -> AgentUri:
    match = _URI.fullmatch(text)
    if match is None:
        web = re.match(r"(https?|wss?)://", text)
        raise ValueError(
            f"start it with agent+{web[0]} or agent://" if web else "the form is agent://host/agent/skill"
        )
    userinfo, at, authority = match["authority"].rpartition("@")
    for part in (
        userinfo,
        authority.replace("[", "").replace("]", ""),
        *match.group("path", "query", "fragment"),
    ):
        if stray := _STRAY.search(part or ""):
            raise ValueError(f"write {stray[0]!r} as {quote(stray[0], errors='surrogatepass')}")
    if "@" in userinfo:
        raise ValueError("write '@' as %40")
    did = _did(authority)
    host, port = ("", None) if did else _host_and_port(authority)
    return AgentUri(
        host,
        port,
        tuple(unquote(segment, errors="strict") for segment in match["path"].split("/")[1:]),
        tuple(parse_qsl(match["query"] or "", keep_blank_values=True, errors="strict")),
        match["fragment"] and unquote(match["fragment"], errors="strict"),
        match["binding"] and match["binding"].lower(),
        did,
        userinfo if at else None,
    )


def _did(authority: str) -> str | None:
    if authority.lower().startswith("did%3a"):
        did = unquote(authority, errors="strict")
    elif authority.lower().startswith("did:") and not re.fullmatch("[0-9]*", authority[4:]):
        did = authority  # the convenience form, whose own escapes (a did:web port) stay
    else:
        return None
    did = "did" + did[3:]
    if not _DID.fullmatch(did):
        raise ValueError("a DID has the form did:method:identifier")
    return did


def _host_and_port(authority: str) -> tuple[str, int | None]:
    match = _HOST_AND_PORT.fullmatch(authority)
    if match is None:
        raise ValueError("a port is a number, and an IPv6 address goes in brackets")
    digits = match["port"]
    if digits and (len(digits.lstrip("0")) > 5 or int(digits) > 65535):
        raise ValueError("a port is at most 65535")
    if match["literal"] is not None:
        try:
            host = str(ipaddress.IPv6Address(match["literal"].replace("%", "!")))  # zones are not in RFC 3986
        except ValueError:
            raise ValueError("the brackets hold no IPv6 address") from None
    else:
        host = unquote(match["name"], errors="strict").lower()
        if not host:
            raise ValueError("it names no host")
        if stray := _NOT_IN_A_HOST.search(host):
            raise ValueError(f"a host name cannot hold {stray[0]!r}")
    return host, int(digits) if digits else None


def did_web_url(did: str) -> str:
    """Where a did:web document is published. Raises InvalidUri."""
    domain, *path = did.split(":")[2:]
    domain = unquote(domain).lower()
    match = re.fullmatch(r"[a-z0-9_.-]+(?::([0-9]{1,5}))?", domain)
    if not match or int(match[1] or 0) > 65535 or any(unquote(name) in ("", ".", "..") for name in path):
        raise InvalidUri(f"{quoted(did)} does not have the form did:web:host[%3Aport][:path].")
    return f"https://{domain}/{'/'.join(path) or '.well-known'}/did.json"


def version_in(query: Sequence[tuple[str, str]]) -> str | None:
    """What `?version=` says. It picks the agent's version, unless the skill has such a parameter."""
    return next((text for name, text in query if name == "version"), None)


def takes_version(schema: Mapping[str, Any]) -> bool:
    """Whether parameters of that schema have one named `version`, or are said to have any name."""
    named = schema.get("properties")
    is_named = isinstance(named, Mapping) and "version" in named
    return is_named or schema.get("additionalProperties", False) is not False


def without_version(query: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    return tuple(pair for pair in query if pair[0] != "version")
