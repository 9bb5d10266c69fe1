"""Agents that the user lists by hand, in place of discovery."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from agentserve.client.net.fetching import Trail, web_url
from agentserve.client.resolution import origin_of
from agentserve.client.resolving.documents import Descriptor, read_descriptor
from agentserve.client.resolving.endpoints import offered
from agentserve.client.resolving.targets import names_in
from agentserve.client.uris import AgentUri
from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.core.values import saved

# A descriptor's URL, a file that holds one, or the descriptor itself.
Source = str | os.PathLike[str] | Mapping[str, Any]


class StaticListing(NamedTuple):
    url: str | None
    descriptor: Descriptor | None
    origin: str | None  # the user chose this place, so the credentials for the URI are meant for it


class StaticMap:
    """Raises SetupError for an entry that is wrong. A key's binding does not matter."""

    def __init__(self, entries: Mapping[str, Source]) -> None:
        self._listings: dict[tuple[str, ...], StaticListing] = {}
        for key, source in entries.items():
            try:
                uri = AgentUri.parse(key)
                self._listings[uri.authority, *names_in(uri)] = _listing(source)
            except Problem as problem:
                raise SetupError(f"The static entry {quoted(key)} cannot be used. {problem.detail}") from None
            except OSError as error:
                raise SetupError(f"The descriptor file {source} cannot be read ({error.strerror}).") from None

    def find(self, uri: AgentUri) -> tuple[StaticListing, list[str]] | None:
        """The entry with the longest matching path, and the segments after it."""
        if self._listings:
            names = names_in(uri)
            for length in range(len(names), -1, -1):
                if listing := self._listings.get((uri.authority, *names[:length])):
                    return listing, names[length:]
        return None


def _listing(source: Source) -> StaticListing:
    if isinstance(source, str) and "://" in source:
        return StaticListing(source, None, origin_of(web_url(source).geturl()))
    if isinstance(source, Mapping):
        descriptor = read_descriptor(source, "It")
    else:
        descriptor = read_descriptor(saved.read_json(Path(source).read_bytes(), str(source)), str(source))
    endpoints = offered(descriptor, "", Trail(""))
    return StaticListing(None, descriptor, origin_of(endpoints[0].url) if endpoints else None)
