"""The ASGI application. Calls take a short path of their own; Starlette routes the rest."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from agentserve.core import operations
from agentserve.core.calls import Call, Emit, Event, discard
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.request_rules import PLAIN_ACCEPTS, no_stream_accepted, takes_body
from agentserve.core.dispatch.screening import screen_agent
from agentserve.core.media import JSON, MULTIPART, NDJSON_TYPES, refuses_streams, stream_type
from agentserve.core.problems import Problem
from agentserve.transports.http.files import FILES, Download, hide_signature, is_signed_download, take_upload
from agentserve.transports.http.operations import ByMethod, by_path, call_of, under_each_base
from agentserve.transports.http.origins import OriginPolicy
from agentserve.transports.http.paths import agent_in, escaped_path, split_skill
from agentserve.transports.http.proxies import TrustedProxies
from agentserve.transports.http.replies import reply, respond
from agentserve.transports.http.requests import HttpRequest
from agentserve.transports.http.streams import EventStream

Endpoint = Callable[[HttpRequest], Awaitable[None]]

_REQUEST = "agentserve.request"
_ESCAPED = "agentserve.escaped"
_EXPOSED = [
    "location",
    "retry-after",
    "etag",
    "link",
    "sunset",
    "x-agent-version",
    "x-task-id",
    "x-conversation-id",
    "mcp-session-id",
    "x-confidence",
    "idempotent-replayed",
    "content-digest",
    "content-disposition",
    "content-range",
    "signature",
    "signature-input",
    "www-authenticate",
    "ratelimit",
    "ratelimit-policy",
]


class HttpApp:
    """Operations bring their routes, and `route` adds any other. An endpoint may raise a Problem."""

    def __init__(
        self, dispatcher: Dispatcher, policy: OriginPolicy, proxies: TrustedProxies | None = None
    ) -> None:
        self._proxies = proxies
        self.dispatcher = dispatcher
        self._added: list[Route] = []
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
        self._for_any_page = CORSMiddleware(
            _Endpoint(self._route),
            allow_origins=["*"],
            allow_methods=["GET", "HEAD"],
            allow_headers=["range", "if-range"],
            expose_headers=["accept-ranges", "content-disposition", "content-range", "etag"],
        )
        self._skills: dict[str, tuple[str, None, str | None, bool]] = {}
        for agent in dispatcher.catalog:
            for skill_id, skill in [*agent.skills.items(), (None, agent.default_skill)]:
                if skill is not None:  # another version's skill of that id may stream
                    may_stream = skill.signature.streams or len(agent.versions) > 1
                    path = f"{agent.path}/{skill_id}" if skill_id else agent.path
                    self._skills[path] = (agent.key, None, skill_id, may_stream)
        self.route(operations.Route.default("{op}").path, self._operate_by_name, ["POST"])
        for path in under_each_base(operations.SUBMIT_PATH):
            self.route(path, self._submit, ["POST"])

    def route(self, path: str, endpoint: Endpoint, methods: Sequence[str] = ("GET",)) -> None:
        """The path's parameters are in `request.scope["path_params"]`."""
        self._added.append(Route(path, _Endpoint(endpoint), methods=methods))

    @cached_property
    def _routers(self) -> dict[str, Router]:
        """One for each first segment, as Starlette tries routes one by one. That of "{" is for any other.

        They are made for the first request that needs them, when every operation has been declared.
        """
        declared = [
            Route(path, _Endpoint(partial(self._operate, served)), methods=list(served))
            for path, served in by_path(self.dispatcher.operations.values()).items()
        ]
        # Those under `/{agent}` come last, or they would take `.well-known` or `mcp` for an agent's name.
        routes = sorted([*declared, *self._added], key=lambda route: route.path.startswith("/{"))
        heads = [(route.path.split("/")[1], route) for route in routes]
        router = partial(Router, redirect_slashes=False, default=_Endpoint(self._unrouted))
        return {
            first: router([route for head, route in heads if head == first or "{" in head])
            for first in {"{", *(head for head, _ in heads)}
        }

    async def _operate(self, served: ByMethod, request: HttpRequest) -> None:
        operation, route = served.get(request.scope["method"]) or served["GET"]  # which also answers HEAD
        await self._run(request, operation.name, route)

    async def _operate_by_name(self, request: HttpRequest) -> None:
        op = request.scope["path_params"].pop("op")
        if op == "call":
            raise Problem.of("not-found", "A skill is called at its own path.")
        await self._run(request, op, operations.Route.default(op))

    async def _submit(self, request: HttpRequest) -> None:
        names = request.scope["path_params"]
        request.headers["prefer"] = "respond-async"  # and no `wait`, which would answer with the result
        await self.invoke(request, agent_in(names), names.get("version"), names["skill"], may_stream=False)

    async def _run(self, request: HttpRequest, op: str, route: operations.Route) -> None:
        operation = self.dispatcher.operations.get(op)  # the dispatcher refuses one that it does not know
        call = await call_of(request, op, route, operation.operands if operation else None, self.dispatcher)
        if route.raw and route.has_body:
            await take_upload(request, call, self.dispatcher)
            await self.answer(request, call, route.status)
        elif route.raw:
            download = Download(request, call)
            await download.finish(await self.dispatch(request, call, download.emit))
        elif operation is None or operation.timing == "unary":
            await self.answer(request, call, route.status)
        elif refuses_streams(call.accept or ""):
            raise no_stream_accepted(op)
        else:
            await self._stream(request, call, always=True)

    async def answer(self, request: HttpRequest, call: Call, status: int = 200) -> None:
        """Run a call, and respond with its last event. `status` is for a result."""
        event = await self.dispatch(request, call, discard)
        if status == 200 or event.kind != "result":
            await reply(request, call, event)
        else:
            kind = {} if status == 204 else {"content-type": "application/json"}
            await respond(request, status, {**kind, **call.reply_meta}, event.data)

    def dispatch(self, request: HttpRequest, call: Call, emit: Emit) -> Awaitable[Event]:
        """Run a call that is cancelled if its caller goes away."""
        link = request.link
        if request.claim is not None:
            request.claim.calls.append(call)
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
        if request.link is None and request.path.startswith(FILES):
            hide_signature(request)
        try:
            request.base_url = self._policy.base_url(request)
            if ("origin" in headers or "sec-fetch-site" in headers) and (cors := self._cors_for(request)):
                await cors({**request.scope, _REQUEST: request}, receive, send)
                return
        except Problem as problem:
            await self._refuse(request, problem)
            return
        await self._route(request)

    def _cors_for(self, request: HttpRequest) -> CORSMiddleware | None:
        """None for a page of our own. Raises for another site's, unless it is allowed or has a signed URL."""
        try:
            return self._with_cors if self._policy.is_cross_origin(request) else None
        except Problem:
            if is_signed_download(request):
                return self._for_any_page
            raise

    async def _route(self, request: HttpRequest) -> None:
        scope, path = request.scope, request.path
        try:
            if scope["type"] == "http" and (known := self._skills.get(path)):
                await self.invoke(request, *known)
                return
            # Starlette sets a scope's `app`, and raises its refusals instead of writing them, only inside an app.
            escaped = escaped_path(path, scope.get("raw_path")) if path.startswith("/-/") else path
            inner = {
                **scope,
                _REQUEST: request,
                _ESCAPED: escaped != path,
                "path": escaped.rstrip("/") or "/",
                "root_path": "",
                "app": self,
                "path_params": {},
            }
            router = self._routers.get(path[1:].partition("/")[0]) or self._routers["{"]
            await router(inner, request.receive, request.send)
        except Problem as problem:
            await self._refuse(request, problem)
        except HTTPException as error:
            await self._refuse(request, Problem(error.status_code, error.detail, headers=error.headers))
        finally:
            if request.link is not None:
                request.link.on_lost = None
            if request.claim is not None or request.screened is not None:
                request.release()

    async def _refuse(self, request: HttpRequest, problem: Problem) -> None:
        """Answer a request that never became a call, a WebSocket handshake included."""
        call = request.screened or request.call(None, None)
        await reply(request, call, self.dispatcher.refuse(call, problem))

    async def _unrouted(self, request: HttpRequest) -> None:
        if request.scope["type"] == "websocket" and self.websocket is not None:
            await self.websocket(request)
        elif request.scope["path"] == "/" and request.scope["method"] != "POST":
            await self.answer(
                request, request.operation("agents")
            )  # a browser's first visit must not run a skill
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
        method, request.runs_skill = request.scope["method"], True
        if method != "POST" and method != "GET":
            detail = f"{method} never runs a skill. Use POST, or GET for one that is read_only."
            raise Problem.of("method-not-allowed", detail, headers={"allow": "GET, POST"})
        # An input stream is read only by the skill, which is past its gate.
        link = request.link  # the first test spares a plain call the rest
        plain = link is not None and link.whole_request and "content-encoding" not in request.headers
        form = None
        if request.headers.get("content-type") != JSON and method == "POST" and request.is_multipart:
            from agentserve.transports.http.multipart import Form  # start-up does without its parser

            target = (await self._screen(request, agent, version, skill)).target
            assert isinstance(target, CompiledSkill)
            form = None if takes_body(target, MULTIPART) else Form(request, self.dispatcher, target)
        elif not plain and method == "POST" and request.is_upload and request.media_type not in NDJSON_TYPES:
            await self._screen(request, agent, version, skill)
        call = await request.invocation(agent, skill, self.dispatcher.resources, form is None)
        try:
            if form is not None:
                await form.fill(call)
            if version is not None:
                call.version = version
            if (call.query or "x-session-id" in call.meta) and self.adapt is not None:
                self.adapt(call)
            if may_stream or (call.accept not in PLAIN_ACCEPTS and stream_type(call.accept or "")):
                await self._stream(request, call)
            else:
                await reply(request, call, await self.dispatch(request, call, discard))
        finally:
            if call.uploads:  # it ended before the skill's admission took them over
                await self.dispatcher.resources.file_store().discard(call.uploads)

    async def _screen(
        self, request: HttpRequest, agent: str | None, version: str | None, skill: str | None
    ) -> Call:
        call, catalog = request.operation("call", agent, version), self.dispatcher.catalog
        call.skill = skill
        check: Callable[[Call], Awaitable[None]] = self.dispatcher.screen
        if request.is_form and len(catalog.find(agent).versions) > 1:  # one of its fields may be the version
            check = partial(screen_agent, catalog)
        await request.screen(call, check, self._limits)
        return call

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
        if scope.pop(_ESCAPED, False):
            scope["path"] = unquote(scope["path"])
            scope["path_params"] = {name: unquote(text) for name, text in scope["path_params"].items()}
        request.scope, request.send = scope, send
        await self._endpoint(request)
