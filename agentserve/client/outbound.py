"""`ctx.call`, `ctx.stream` and `ctx.submit`: a skill's calls to other agents."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from agentserve.client.calls import payloads, results
from agentserve.client.calls.credentials import Keyring
from agentserve.client.calls.downloads import FileDownload
from agentserve.client.calls.following import Follower
from agentserve.client.calls.routes import CallTarget
from agentserve.client.calls.skills import SkillCall
from agentserve.client.connectors.dialling import Dialling
from agentserve.client.errors import AddressRefused, AgentNotFound, NoTransport
from agentserve.client.in_process import InProcessConnector, InProcessLocator, is_short, split
from agentserve.client.options import CALL_NAMES, Options, check_options
from agentserve.client.recorded import RecordedCall, RecordedStream, child_of, recording_answers
from agentserve.client.resolution import PORTS, Resolution, origin_of
from agentserve.client.uris import AgentUri
from agentserve.core import meta as meta_entries
from agentserve.core.blobs import Blob, Content
from agentserve.core.calls import Call, Journal
from agentserve.core.clock import unchecked_seconds
from agentserve.core.definition.catalog import CompiledSkill, skill_of
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.memory import SMALL
from agentserve.core.meta import CHAIN
from agentserve.core.outbound.children import label_of
from agentserve.core.ports import Activity, Child, Entry
from agentserve.core.problems import Problem, quoted
from agentserve.core.workflow.steps import Step
from agentserve.descriptors.addresses import Site
from agentserve.security.hosts import is_loopback, is_wildcard

if TYPE_CHECKING:
    from agentserve.client.remote import RemoteLocator

TRANSPORT = "inprocess"
MOST_HOPS = 16
_MOST_CARRIED = 8192
_CANCEL_SECONDS = 10.0
_SALT = os.urandom(16)  # so that a mark tells other servers nothing about the parameters


class ServerCalls:
    """Fills the `Outbound` port."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        site: Site,
        dialling: Callable[[], Dialling],
        allow_unix: Collection[str],
    ) -> None:
        self.in_process = InProcessLocator(InProcessConnector(dispatcher, TRANSPORT))
        self._limit = dispatcher.limits.max_message
        self._memory = dispatcher.resources.memory
        self._site = site
        self._dialling = dialling
        self._allow_unix = allow_unix

    @cached_property
    def network(self) -> RemoteLocator:
        from agentserve.client.remote import RemoteLocator

        return RemoteLocator(self._dialling(), {})

    async def call(self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any) -> Any:
        returns = options.pop("returns", Any)
        call = self._begin(parent, uri, params, options)
        if isinstance(call, RecordedCall):
            call.may_park = self._may_park(parent, uri, call.options)
            return payloads.parse(await call.result(), returns)
        return await results.gather(call, call.outputs(eventful=False), returns)

    def stream(
        self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any
    ) -> AsyncGenerator[Any, None]:
        returns = options.pop("returns", Any)
        call = self._begin(parent, uri, params, options)
        if isinstance(call, RecordedCall):
            return RecordedStream(call).chunks(returns)
        return results.each(call, call.outputs(eventful=True), returns)

    async def submit(self, parent: Call, uri: str, params: Mapping[str, Any], **options: Any) -> Child:
        call = self._begin(parent, uri, params, options)
        if isinstance(call, RecordedCall):
            return await call.submitted()
        return child_of(uri, (await call.submit())["id"], call.streams, options)

    async def result(self, parent: Call, child: Child, **options: Any) -> Any:
        returns = options.pop("returns", Any)
        follower = self._follower(parent, child, options)

        async def follow(entry: Entry | None) -> Any:
            if entry is not None:
                entry.follow(child.id, self._may_park(parent, child.uri, follower.options))
            return await results.gather(follower, follower.outputs(), Any)

        return payloads.parse(await _recorded(parent.journal, "result", child, follow), returns)

    async def cancel(self, parent: Call, child: Child, *, recorded: bool = True) -> None:
        async def cancel(_: Entry | None) -> None:
            try:
                await self._follower(parent, child, {"timeout": _CANCEL_SECONDS}).run(
                    "task.cancel", task=child.id
                )
            except Problem as problem:
                if problem.code not in ("conflict", "task-not-found"):  # it has ended
                    raise

        await _recorded(parent.journal if recorded else None, "cancel", child, cancel)

    def content(self, parent: Call, blob: Blob) -> Content:
        download = FileDownload(self.network, "agent://files", {}, self._limit)  # the URI is not used
        download.expect(blob)
        if not download.use_url():
            detail = "There is no such file here, and its `url` is not one that a server signs for a file."
            raise Problem.of("not-found", detail)
        return download

    async def aclose(self) -> None:
        if "network" in vars(self):
            await self.network.aclose()

    def own_names(self, uri: str | AgentUri, home: CompiledSkill | None) -> list[str] | None:
        """The path within this server, if that is where the URI leads.

        The Host of the running call is not consulted: its sender chose it.
        """
        names, _ = split(uri)
        if is_short(uri):
            return self.in_process.expand(names, home.agent if home else None)
        parsed = AgentUri.parse(uri)
        if parsed.binding == "unix":
            return names if self._site.bound.unix and names[0] in self.in_process.catalog.agents else None
        if parsed.binding in ("local", "matrix") or parsed.protocol or parsed.did is not None:
            return None
        port = parsed.port or (80 if parsed.binding in ("http", "ws") else 443)
        for address in filter(None, [self._site.public.http, self._site.bound.http]):
            own = urlsplit(address)
            host, prefix = own.hostname or "", [name for name in own.path.split("/") if name]
            by_another_name = (host == "127.0.0.1" and parsed.host == "localhost") or (
                is_wildcard(host) and is_loopback(parsed.host)
            )
            same = (parsed.host == host or by_another_name) and port == (own.port or PORTS[own.scheme])
            if same and names[: len(prefix)] == prefix:
                return names[len(prefix) :]
        return None

    async def admit_socket(self, uri: AgentUri, options: Options, keyring: Keyring) -> None:
        """Raises AddressRefused. Another server's socket may trust this server's user, whoever chose the URI."""
        allowed, name = self._allow_unix, uri.did or uri.host
        if "*" in allowed:
            return
        try:
            found = await self.network.resolve(uri, options, keyring)
        except (AgentNotFound, NoTransport):  # their words would tell what else runs on this machine
            if name in map(str.lower, allowed):
                raise
        else:
            name = found.agent or name
            if name in allowed or found.endpoints[0].url == self._site.bound.unix:
                return
        raise AddressRefused(
            f"{quoted(name)} is not an agent of this server. To call it by its Unix socket, "
            "name it in allow_unix (--allow-unix)."
        )

    def own_origin(self) -> str:
        return origin_of(self._site.public.http or self._site.bound.http or "https://localhost")

    def _may_park(self, parent: Call, uri: str | AgentUri, options: Options) -> bool:
        """A parked task would neither time out nor hear of progress."""
        here = self.own_names(uri, skill_of(parent)) is not None and not options.get("device")
        return here and not (options.get("timeout") or options.get("on_progress"))

    def _begin(self, parent: Call, uri: str, params: Any, options: Mapping[str, Any]) -> SkillCall:
        given, locator = _options_for(parent, options), _FromCall(self, parent)
        if len(parent.payload) > SMALL:  # the call may come back to this worker, by another name
            self._memory.parents[(given["meta"] or {})[CHAIN].rpartition(",")[2]] = parent
        if parent.journal is None:
            return SkillCall(locator, uri, params, given, self._limit)
        return RecordedCall(parent.journal, locator, uri, params, given, self._limit)

    def _follower(self, parent: Call, child: Child, options: Mapping[str, Any]) -> Follower:
        given = _options_for(parent, {**child.options, **options})
        if parent.journal is not None:
            given = recording_answers(parent.journal, given)
        follower = Follower(_FromCall(self, parent), child.uri, given, self._limit, child.id, known=True)
        follower.streams = child.streams
        return follower


class _FromCall:
    """The locator for one running call's own calls."""

    def __init__(self, server: ServerCalls, parent: Call) -> None:
        self.parent = parent
        self._server = server

    async def http(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> tuple[int, bytes]:
        return await self._server.network.http(method, url, headers, body)

    async def locate(self, uri: str | AgentUri, options: Options, keyring: Keyring) -> CallTarget:
        server, parent = self._server, self.parent
        names = server.own_names(uri, skill_of(parent))
        if names is None or (options.get("device") and not is_short(uri)):
            if (parsed := AgentUri.parse(uri)).binding == "unix":
                await server.admit_socket(parsed, options, keyring)
            return await server.network.locate(uri, options, keyring)
        credentials = {} if keyring.empty else await keyring.for_origin(server.own_origin())

        def prepare(call: Call, skill: CompiledSkill | None) -> None:
            call.parent = parent
            if keyring.empty and _vouches_alike(skill_of(parent), skill):
                call.principal = parent.principal
                # Only for the same caller, or two who chose one id would share the callee's conversation.
                named = meta_entries.conversation_id(parent.meta, parent.parent is None)
                if named and meta_entries.CONVERSATION not in call.meta:
                    call.meta = {**call.meta, meta_entries.CONVERSATION: named}

        version, skill = options.get("version"), options.get("skill")
        return server.in_process.target(names, split(uri)[1], version, credentials, prepare, skill)

    async def resolve(self, uri: str | AgentUri, options: Options, keyring: Keyring) -> Resolution:
        return await self._server.network.resolve(uri, options, keyring)

    def forget(self, uri: str | AgentUri) -> None:
        if self._server.own_names(uri, skill_of(self.parent)) is None:
            self._server.network.forget(uri)


def _options_for(parent: Call, given: Mapping[str, Any]) -> Options:
    options: Any = {"cancel_task": True, **given}
    check_options(options, CALL_NAMES)
    # A streaming skill's `expires` moves on with each event, so only its caller's deadline is handed down.
    target = parent.target
    moving = target is not None and (target.signature.streams or target.signature.input is not None)
    deadline = parent.deadline if moving else parent.expires
    cleaning_up = parent.journal is not None and parent.stopped is not None
    if deadline != math.inf and not cleaning_up:
        remaining = max(deadline - monotonic(), 0.001)
        options["timeout"] = min(unchecked_seconds(options.get("timeout")) or remaining, remaining)
    options["meta"] = {**_carried(parent), **(options.get("meta") or {}), CHAIN: _chain(parent)}
    return cast(Options, options)


def _recorded(
    journal: Journal | None, kind: str, child: Child, run: Callable[[Entry | None], Awaitable[Any]]
) -> Awaitable[Any]:
    if journal is None:
        return run(None)
    return journal.run(Activity(kind, Step(label_of(child.uri)), [child.id], run))


def _vouches_alike(home: CompiledSkill | None, callee: CompiledSkill | None) -> bool:
    """The caller stays who it is only where the same credentials would have let it in directly."""
    return (
        home is not None
        and callee is not None
        and home.gate.authenticators == callee.gate.authenticators
        and home.agent.definition.tenant == callee.agent.definition.tenant
    )


def _carried(parent: Call) -> dict[str, str]:
    """Trace context, baggage and the session, and nothing else. What is broken is dropped, as those standards ask."""
    names = [
        "baggage",
        "x-session-id",
        meta_entries.TURNS,
        meta_entries.TOPIC_CHAIN,
        *(("traceparent", "tracestate") if meta_entries.trace_id(parent.meta) else ()),
    ]
    found = {name: parent.meta.get(name, "").strip() for name in names}
    if parent.turn is not None and found["x-session-id"] == parent.meta.get(meta_entries.CONVERSATION):
        del found["x-session-id"]  # it names a conversation
    if len(found["baggage"]) > _MOST_CARRIED:
        found["baggage"] = found["baggage"][: _MOST_CARRIED + 1].rpartition(",")[0]
    return {
        name: text
        for name, text in found.items()
        if 0 < len(text) <= _MOST_CARRIED and text.isascii() and text.isprintable()
    }


def _chain(parent: Call) -> str:
    """Raises `loop-detected` if this same call is among those that led here, or they are too many."""
    marks = [mark for mark in parent.meta.get(CHAIN, "").split(",") if mark.isalnum() and mark.isascii()]
    own = hashlib.blake2b(
        f"{id(parent.target)}:".encode() + parent.payload, digest_size=8, key=_SALT
    ).hexdigest()
    if own in marks and not (parent.target and parent.target.signature.input):
        detail = f"Calls have gone in a loop: {parent.target} was called again with the same parameters."
    elif len(marks) >= MOST_HOPS:
        detail = f"Calls have gone {MOST_HOPS} agents deep, which is taken for a loop."
    else:
        return ",".join([*(mark[:16] for mark in marks), own])
    raise Problem(508, detail, code="loop-detected")
