"""The ASGI application. Calls take a short path of their own; Starlette routes the rest."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from agentserve.core.calls import Call, Emit, Event, discard
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.request_rules import PLAIN_ACCEPTS
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.transports.http.origins import OriginPolicy
from agentserve.transports.http.paths import agent_in, split_skill
from agentserve.transports.http.proxies import TrustedProxies
from agentserve.transports.http.replies import refuse, reply
from agentserve.transports.http.requests import HttpRequest
from agentserve.transports.http.streams import EventStream, stream_type

Endpoint = Callable[[HttpRequest], Awaitable[None]]

_REQUEST = "agentserve.request"
_EXPOSED = [
    "location",
    "retry-after",
    "etag",
    "link",
    "sunset",
    "x-agent-version",
    "x-task-id",
    "mcp-session-id",
    "x-confidence",
    "idempotent-replayed",
    "content-digest",
    "signature",
    "signature-input",
    "www-authenticate",
    "ratelimit",
    "ratelimit-policy",
]


class HttpApp:
    """Features add their routes with `route` and `agent_route`. An endpoint may raise a Problem."""

    def __init__(
        self, dispatcher: Dispatcher, policy: OriginPolicy, proxies: TrustedProxies | None = None
    ) -> None:
        self._proxies = proxies
        self.dispatcher = dispatcher
        self._router = Router(redirect_slashes=False, default=_Endpoint(self._unrouted))
        self._routes: list[Route] = []
        self.websocket: Endpoint | None = None
        self.adapt: Callable[[Call], None] | None = None  # sees each call that has a query or a session
        self._limits = dispatcher.limits
        self._policy = policy
        self._with_cors = CORSMiddleware(
            _Endpoint(self._route),
            allow_origins=policy.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED,
        )
        self._skills: dict[str, tuple[str, None, str | None, bool]] = {}
        for agent in dispatcher.catalog:
            for skill_id, skill in [*agent.skills.items(), (None, agent.default_skill)]:
                if skill is not None:  # another version's skill of that id may stream
                    may_stream = skill.signature.streams or len(agent.versions) > 1
                    path = f"{agent.path}/{skill_id}" if skill_id else agent.path
                    self._skills[path] = (agent.key, None, skill_id, may_stream)

    def route(self, path: str, endpoint: Endpoint, methods: Sequence[str] = ("GET",)) -> None:
        """The path's parameters are in `request.scope["path_params"]`."""
        self._routes.append(Route(path, _Endpoint(endpoint), methods=methods))
        # Those under `/{agent}` come last, or they would take `.well-known` or `mcp` for an agent's name.
        self._router.routes[:] = sorted(self._routes, key=lambda route: route.path.startswith("/{"))

    def agent_route(self, suffix: str, op: str) -> None:
        """Serve an operation's result under every agent's base."""

        async def endpoint(request: HttpRequest) -> None:
            names = request.scope["path_params"]
            await self.operate(request, op, agent=agent_in(names), version=names.get("version"))

        for base in ("/tenants/{tenant}/{agent}", "/{agent}"):
            self.route(base + suffix, endpoint)
            self.route(base + "/v{version}" + suffix, endpoint)

    async def operate(
        self,
        request: HttpRequest,
        op: str,
        operands: Mapping[str, Any] | None = None,
        *,
        agent: str | None = None,
        version: str | None = None,
        stream: bool = False,
    ) -> None:
        """Answer with one of the dispatcher's operations."""
        call = request.call(agent, None, jsontext.dumps(operands or {}))
        call.op, call.version, call.query = op, version, request.query
        call.accept = request.headers.get("accept")
        if stream:
            await self._stream(request, call, always=True)
        else:
            await reply(request, call, await self.dispatch(request, call, discard))

    def dispatch(self, request: HttpRequest, call: Call, emit: Emit) -> Awaitable[Event]:
        """Run a call that is cancelled if its caller goes away."""
        link = request.link
        if link is None:
            return self._dispatch_watching(request, call, emit)
        link.on_lost = call.cancel
        if link.lost:
            call.cancel()
        return self.dispatcher.dispatch(call, emit)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive, send)
        headers = request.headers
        if self._proxies is not None:
            self._proxies.apply(request)
        try:
            request.base_url = self._policy.base_url(request)
            if ("origin" in headers or "sec-fetch-site" in headers) and self._policy.is_cross_origin(request):
                await self._with_cors({**scope, _REQUEST: request}, receive, send)
                return
        except Problem as problem:
            await refuse(request, problem)
            return
        await self._route(request)

    async def _route(self, request: HttpRequest) -> None:
        scope, path = request.scope, request.path
        try:
            if scope["type"] == "http" and (known := self._skills.get(path)):
                await self.invoke(request, *known)
                return
            # Starlette sets a scope's `app`, and raises its refusals instead of writing them, only inside an app.
            inner = {
                **scope,
                "path": path.rstrip("/") or "/",
                "root_path": "",
                "app": self,
                "path_params": {},
            }
            await self._router({**inner, _REQUEST: request}, request.receive, request.send)
        except Problem as problem:
            await refuse(request, problem)
        except HTTPException as error:
            await refuse(request, Problem(error.status_code, error.detail, headers=error.headers))
        finally:
            if request.link is not None:
                request.link.on_lost = None

    async def _unrouted(self, request: HttpRequest) -> None:
        if request.scope["type"] == "websocket" and self.websocket is not None:
            await self.websocket(request)
        elif request.scope["path"] == "/" and request.scope["method"] != "POST":
            await self.operate(request, "agents")  # a browser's first visit must not run a skill
        else:
            await self.invoke(request, *split_skill(request.scope["path"]), may_stream=True)

    async def invoke(
        self,
        request: HttpRequest,
        agent: str | None,
        version: str | None,
        skill: str | None,
        may_stream: bool,
    ) -> None:
        """Answer by running a skill."""
        method = request.scope["method"]
        if method != "POST" and method != "GET":
            detail = f"{method} never runs a skill. Use POST, or GET for one that is read_only."
            raise Problem.of("method-not-allowed", detail, headers={"allow": "GET, POST"})
        call = await request.invocation(agent, skill, self._limits)
        if version is not None:
            call.version = version
        if (call.query or "x-session-id" in call.meta) and self.adapt is not None:
            self.adapt(call)
        if may_stream or (call.accept not in PLAIN_ACCEPTS and stream_type(call.accept or "")):
            await self._stream(request, call)
        else:
            await reply(request, call, await self.dispatch(request, call, discard))

    async def _stream(self, request: HttpRequest, call: Call, always: bool = False) -> None:
        stream = EventStream(request, call, self._limits, always)
        try:
            await stream.finish(await self.dispatch(request, call, stream.emit))
        finally:
            stream.close()

    async def _dispatch_watching(self, request: HttpRequest, call: Call, emit: Emit) -> Event:
        with request.watching(call.cancel):
            return await self.dispatcher.dispatch(call, emit)


class _Endpoint:
    """Hands an endpoint the request that is already parsed, with what the layers between have changed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request: HttpRequest = scope.pop(_REQUEST)
        request.scope, request.send = scope, send
        await self._endpoint(request)
