"""The registry's own credentials, each for one origin and for the publishers that the operator trusts."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict

from agentserve.client.calls.credentials import Keyring
from agentserve.client.options import Options
from agentserve.client.resolution import origin_of
from agentserve.core.outbound.options import Http
from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.core.values.checking import checked
from agentserve.core.values.saved import read_settings
from agentserve.registry.catalogue.entries import ADMIN, Identity
from agentserve.security.tokens import ClientCredentials


def _fit_for_a_header(secret: str) -> str:
    text = secret.strip().removeprefix("Bearer ")
    if not (text.isascii() and text.isprintable()):
        raise ValueError("It holds a character that a header cannot carry")
    return text


_Secret = Annotated[str, AfterValidator(_fit_for_a_header)]


class _OAuthClient(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    client_id: str
    client_secret: str | None = None
    issuer: str | None = None
    token_url: str | None = None
    scopes: list[str] | str = []
    audience: str | None = None
    resource: str | None = None
    secret_in_body: bool = False


class _Login(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    token: _Secret | None = None
    api_key: _Secret | None = None
    client_credentials: _OAuthClient | None = None
    publishers: list[str] = []


class GatewayCredentials:
    """Anyone who may publish can name any endpoint, so an origin alone must not unlock a secret."""

    def __init__(self, path: Path | None, http: Http) -> None:
        self._http = http
        self._logins: dict[str, tuple[Options, list[str]]] = {}
        if path is not None:
            what = f"--gateway-credentials {path}"
            listed = read_settings(path, what)
            if not isinstance(listed, dict):
                raise SetupError(
                    f'{what} should look like {{"https://agents.example.com": {{"token": "..."}}}}.'
                )
            for origin, given in listed.items():
                self._add(origin, given, what)

    def options(self, url: str, owner: Identity) -> Options:
        """For the client. Empty where the registry has nothing for this origin and publisher."""
        options, publishers = self._logins.get(origin_of(url), (Options(), []))
        tenant, _, subject = owner
        trusted = owner == ADMIN.identity or (f"{tenant}/{subject}" if tenant else subject) in publishers
        return options.copy() if trusted else {}

    async def headers(self, url: str, owner: Identity) -> dict[str, str]:
        return await Keyring(self.options(url, owner), {}, self._http, None).for_origin(origin_of(url))

    def renew(self, url: str, owner: Identity, refused: Mapping[str, str]) -> bool:
        """After a 401 to those headers: forgets their token, and says whether another can be had."""
        source = self.options(url, owner).get("token")
        sent = refused.get("authorization", "").removeprefix("Bearer ")
        return isinstance(source, ClientCredentials) and bool(sent) and source.forget(sent)

    def _add(self, key: str, given: Any, what: str) -> None:
        origin = _origin(key, what)
        if origin in self._logins:
            raise SetupError(f"{what} has two logins for {origin}. Keep one.")
        try:
            login = checked(_Login, given, f"In {what}, the login for {quoted(origin)}")
        except Problem as problem:
            raise SetupError(problem.detail) from None
        if sum(map(bool, (login.token, login.api_key, login.client_credentials))) != 1:
            raise SetupError(f"In {what}, give {origin} one of token, api_key and client_credentials.")
        options: Options = {"api_key": login.api_key} if login.api_key else {"token": login.token}
        if login.client_credentials:
            try:
                options["token"] = ClientCredentials(**login.client_credentials.model_dump())
            except SetupError as error:
                raise SetupError(
                    f"In {what}, the client_credentials of {origin} are wrong. {error}"
                ) from None
        self._logins[origin] = (options, login.publishers)


def _origin(key: str, what: str) -> str:
    """A path is refused, since the secret would go to the rest of the origin too."""
    text = key.strip().replace("agent://", "https://", 1).removeprefix("agent+")
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        if parts.scheme and parts.hostname and not ("@" in text or parts.path.strip("/") or parts.query):
            return origin_of(text)
    raise SetupError(f"In {what}, each key is an origin with no path, such as https://agents.example.com.")
