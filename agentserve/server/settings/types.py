"""What several groups of settings share."""

from __future__ import annotations

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from agentserve.security.hosts import is_wildcard


class SettingsGroup:
    """Fields and validators of `Settings`. Were each group a model too, every start would take 10 ms longer."""


def _split(value: Any) -> Any:
    given = [value] if isinstance(value, str) else value
    if not isinstance(given, list | tuple | set | frozenset):
        return value
    return tuple(part.strip() for entry in given for part in str(entry).split(",") if part.strip())


def published_url(*schemes: str) -> AfterValidator:
    """Checks a URL that will be shown to every caller."""

    def check(url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if (
            parts.scheme not in schemes
            or not parts.hostname
            or parts.port == 0
            or parts.query
            or parts.fragment
        ):
            raise ValueError(f"it should look like {schemes[0]}://agents.example.com")
        if "@" in parts.netloc or is_wildcard(parts.hostname):
            raise ValueError("it is published, so it cannot hold credentials or a wildcard address")
        return url.rstrip("/")

    return AfterValidator(check)


Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]
# A repeated flag, or values separated by commas.
Several = Annotated[tuple[str, ...], BeforeValidator(_split)]
