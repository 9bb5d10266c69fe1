"""Where an outgoing call gets its bearer token: `token=` on `ctx.call` and on `Client`."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any, Required, TypedDict, Unpack
from urllib.parse import quote_plus, urlencode
from weakref import WeakValueDictionary

from agentserve.core.calls import Call, enclosing_attempt
from agentserve.core.outbound.options import Http, TokenSource
from agentserve.core.principals import bearer_token
from agentserve.core.problems import DefinitionError, Problem
from agentserve.core.values import jsontext
from agentserve.security.auth.issuers import IssuerError, discover, require_safe_url, shown

_ACCESS_TOKEN = "urn:ietf:params:oauth:token-type:access_token"
_MOST_KEPT = 1024
_RENEW_EARLY = 30.0
_ASSUMED_LIFETIME = 60.0
_HEADER_SAFE = re.compile(r"[!-~]+")
_ERROR_CODE = re.compile(r"[a-z_]{1,40}")


class GrantOptions(TypedDict, total=False):
    client_id: Required[str]
    client_secret: str | None
    issuer: str | None
    token_url: str | None
    scopes: Iterable[str]
    audience: str | None
    resource: str | None
    secret_in_body: bool


class _Grant(TokenSource):
    """A grant at a token endpoint, named by `token_url` or found from `issuer`."""

    def __init__(
        self,
        *,
        client_id: str,
        client_secret: str | None = None,
        issuer: str | None = None,
        token_url: str | None = None,
        scopes: Iterable[str] = (),
        audience: str | None = None,
        resource: str | None = None,
        secret_in_body: bool = False,
    ) -> None:
        name = type(self).__name__
        if (issuer is None) == (token_url is None):
            raise DefinitionError(f"{name} takes either issuer= or token_url=.")
        require_safe_url(f"The {'issuer' if issuer else 'token_url'} of {name}", issuer or token_url or "")
        self.client_id = client_id
        self._issuer = issuer or ""
        self._token_url = token_url
        self._headers = {"content-type": "application/x-www-form-urlencoded", "accept": "application/json"}
        scope = scopes if isinstance(scopes, str) else " ".join(scopes)
        form = {"scope": scope, "audience": audience, "resource": resource}
        if client_secret is None or secret_in_body:
            form |= {"client_id": client_id, "client_secret": client_secret}
        else:
            pair = f"{quote_plus(client_id)}:{quote_plus(client_secret)}"
            self._headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        self._form = {field: value for field, value in form.items() if value}
        self._kept: dict[bytes, tuple[str, float]] = {}
        # One request at a time for each token. A source may serve several event loops.
        self._turns: WeakValueDictionary[tuple[bytes, object], asyncio.Lock] = WeakValueDictionary()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(client_id={self.client_id!r})"

    def forget(self, token: str) -> bool:
        for key, (kept, _) in list(self._kept.items()):
            if kept == token:
                self._kept.pop(key, None)
        return True

    async def _obtain(self, http: Http, grant: Mapping[str, str], not_after: float = math.inf) -> str:
        body = urlencode({**grant, **self._form}).encode()
        key = hashlib.sha256(body).digest()
        async with self._turns.setdefault((key, asyncio.get_running_loop()), asyncio.Lock()):
            token, until = self._kept.get(key, ("", 0.0))
            if (asked := time.time()) < until:
                return token
            try:
                token, lifetime = await self._request(http, body)
            except IssuerError as error:
                raise Problem.of("bad-gateway", f"{self!r} got no token: {error}.") from None
            if len(self._kept) >= _MOST_KEPT:
                self._kept.pop(next(iter(self._kept)), None)
            self._kept[key] = token, min(asked + lifetime - min(_RENEW_EARLY, lifetime / 2), not_after)
            return token

    async def _request(self, http: Http, body: bytes) -> tuple[str, float]:
        url = self._token_url = self._token_url or await discover(http, self._issuer, "token_endpoint")
        status, content = await http("POST", url, self._headers, body)
        answer = jsontext.object_in(content) or {}
        if status != 200:
            # Only the code: a description may repeat the token or the secret that was sent.
            code = _ERROR_CODE.fullmatch(str(answer.get("error")))
            raise IssuerError(f"{shown(url)} answered {status} {code[0] if code else ''}".rstrip())
        token = answer.get("access_token")
        bearer = str(answer.get("token_type", "bearer")).lower() == "bearer"
        if not bearer or not isinstance(token, str) or not _HEADER_SAFE.fullmatch(token):
            raise IssuerError(f"{shown(url)} answered without a bearer token")
        return token, _seconds(answer.get("expires_in"), _ASSUMED_LIFETIME)


class ClientCredentials(_Grant):
    """Calls as the agent itself (RFC 6749, section 4.4). Make it once: it keeps its token.

    Raises DefinitionError without one of `issuer` and `token_url`. Calls that get no token are `bad-gateway`.
    """

    async def token(self, http: Http, parent: Call | None = None) -> str:
        return await self._obtain(http, {"grant_type": "client_credentials"})


class TokenExchange(_Grant):
    """Calls for the caller, with a token that the issuer gives in exchange for the caller's (RFC 8693).

    `actor` supplies the actor token, for issuers that do not take the client for the actor.
    """

    def __init__(self, *, actor: TokenSource | None = None, **client: Unpack[GrantOptions]) -> None:
        super().__init__(**client)
        self._actor = actor

    async def token(self, http: Http, parent: Call | None) -> str:
        if enclosing_attempt(parent) is not None:
            raise Problem.of(
                "forbidden", "A task never holds its caller's token to exchange. Use ClientCredentials."
            )
        subject = bearer_token(parent.meta) if parent else None
        if parent is None or parent.principal is None or subject is None:
            raise Problem.of(
                "forbidden", "TokenExchange works only in ctx.call, for a caller who sent a bearer token."
            )
        grant = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token": subject,
            "subject_token_type": _ACCESS_TOKEN,
        }
        if self._actor is not None:
            grant |= {"actor_token": await self._actor.token(http, parent), "actor_token_type": _ACCESS_TOKEN}
        return await self._obtain(http, grant, _seconds(parent.principal.claims.get("exp"), math.inf))


def _seconds(value: Any, otherwise: float) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return otherwise
    return max(number, 0.0) if math.isfinite(number) else otherwise
