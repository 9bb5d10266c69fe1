"""The registry's own credentials, each for one origin and for the publishers that the operator trusts."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from agentserve.client.calls.credentials import Keyring
from agentserve.client.options import Options
from agentserve.client.resolution import origin_of
from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.registry.access import ADMIN
from agentserve.registry.entries import Identity
from agentserve.registry.records import checked
from agentserve.security.json_files import read_json
from agentserve.security.tokens import ClientCredentials

if TYPE_CHECKING:
    from agentserve.security.issuers import Http


class _Login(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    token: str | None = None
    api_key: str | None = None
    client_credentials: dict[str, Any] | None = None
    publishers: list[str] = []


class Credentials:
    """Anyone who may publish can name any endpoint, so an origin alone must not unlock a secret."""

    def __init__(self, path: Path | None, http: Http) -> None:
        self._http = http
        self._logins: dict[str, tuple[Options, list[str]]] = {}
        if path is not None:
            what = f"--gateway-credentials {path}"
            listed = read_json(path, what)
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

    def _add(self, origin: str, given: Any, what: str) -> None:
        try:
            if "://" not in origin or "@" in origin:
                raise ValueError
            origin = origin_of(origin)
        except ValueError:
            raise SetupError(
                f"In {what}, each key is an origin, such as https://agents.example.com."
            ) from None
        try:
            login = checked(_Login, given, f"In {what}, the login for {quoted(origin)}")
        except Problem as problem:
            raise SetupError(problem.detail) from None
        if sum(map(bool, (login.token, login.api_key, login.client_credentials))) != 1:
            raise SetupError(f"In {what}, give {origin} one of token, api_key and client_credentials.")
        options: Options = {"api_key": login.api_key} if login.api_key else {"token": login.token}
        if login.client_credentials:
            try:
                options["token"] = ClientCredentials(**login.client_credentials)
            except TypeError as error:
                raise SetupError(
                    f"In {what}, the client_credentials of {origin} are wrong: {error}."
                ) from None
        self._logins[origin] = (options, login.publishers)
