"""Test skills through the real dispatcher and task engine, with no sockets."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from inspect import ismodule
from typing import Any

from agentserve.client.caller import Caller
from agentserve.client.calls.credentials import Keyring
from agentserve.client.calls.routes import Target
from agentserve.client.messages import Question
from agentserve.client.neighbours import Neighbours, is_short, split
from agentserve.client.options import CALL_NAMES, DEFAULT_NAMES, TEST_NAMES, Options, check_options
from agentserve.client.resolution import Endpoint, Resolution
from agentserve.client.sync import Portal, SyncCaller, relayed
from agentserve.client.uris import AgentUri
from agentserve.core import jsontext
from agentserve.core.agents import Agent
from agentserve.core.calls import Call
from agentserve.core.catalog import CompiledSkill
from agentserve.core.principals import Principal
from agentserve.core.problems import Problem
from agentserve.core.skills import options_of
from agentserve.server.runtime import Runtime
from agentserve.server.server import Server
from agentserve.server.targets import load_agents

__all__ = ["Caller", "SyncCaller", "TestClient"]

_ORIGIN = "https://localhost:443"
_OWN_OPTIONS = (DEFAULT_NAMES | TEST_NAMES) - {"timeout"}  # here, `timeout` is the server's setting


class TestClient:
    """`with TestClient(agents) as client:` gives a `SyncClient`'s methods, and `async with` a `Client`'s.

    A URI may be `skill`, `agent/skill` or a full one, whose host is ignored. `principal` is the caller,
    in place of authentication. `answers` are given to questions in turn, or by their text. Other keywords
    are defaults for calls, or go to `Server`, such as `overrides`.
    """

    __test__ = False

    def __init__(self, agents: Any, **options: Any) -> None:
        self._defaults = {name: value for name, value in options.items() if name in _OWN_OPTIONS}
        check_options(self._defaults, _OWN_OPTIONS)
        self._settings = {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
        self._agents = agents
        self._entered: Caller | SyncCaller | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Caller, name):
            raise AttributeError(f"TestClient has no attribute {name!r}")
        if self._entered is None:
            raise RuntimeError("Enter the TestClient first, by `with` or `async with`, to start its agents.")
        return getattr(self._entered, name)

    async def __aenter__(self) -> Caller:
        self._stack = contextlib.AsyncExitStack()
        self._entered = caller = await self._stack.enter_async_context(self._serving(self._defaults))
        return caller

    async def __aexit__(self, *_: object) -> None:
        self._entered = None
        await self._stack.aclose()

    def __enter__(self) -> SyncCaller:
        self._portal = Portal()
        try:
            self._entered = SyncCaller(self._portal, self._portal.run(self._start))
        except BaseException:
            self._portal.close()
            raise
        return self._entered

    def __exit__(self, *_: object) -> None:
        self._entered = None
        try:
            self._portal.run(self._finish)
        finally:
            self._portal.close()

    async def _start(self) -> Caller:
        """One task enters and leaves the lifespans, as a task group inside one demands."""
        ready: asyncio.Future[Caller] = asyncio.get_running_loop().create_future()
        self._leave = asyncio.Event()

        async def hold() -> None:
            async with self._serving(relayed(self._defaults)) as caller:
                ready.set_result(caller)
                await self._leave.wait()

        self._holder = asyncio.create_task(hold())
        either: list[asyncio.Future[Any]] = [ready, self._holder]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._holder.done():
            self._holder.result()
        return ready.result()

    async def _finish(self) -> None:
        self._leave.set()
        await self._holder

    @contextlib.asynccontextmanager
    async def _serving(self, defaults: Any) -> AsyncIterator[Caller]:
        with tempfile.TemporaryDirectory(prefix="agentserve-test-") as folder:
            # Variables that are set for a deployment must not lead a test to its real tasks or audit log.
            settings: dict[str, Any] = {
                "store": None,
                "audit_dir": None,
                "state_dir": folder,
                "grace": 0,
                **self._settings,
            }
            server = Server(_as_agents(self._agents), **settings)
            server.catalog.principals_given = True
            async with server.lifespan():
                locator = _TestLocator(server.runtime)
                yield _TestCaller(locator, _scripted(defaults), server.settings.max_message)


class _TestCaller(Caller):
    _known_options = CALL_NAMES | TEST_NAMES

    def _options_for(self, given: Options, defaults: Options | None = None) -> Options:
        return super()._options_for(_scripted(given), defaults)


class _TestLocator:
    parent = None

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._neighbours = Neighbours(runtime.dispatcher, "test")

    async def http(self, method: str, url: str, headers: Mapping[str, str], body: bytes) -> tuple[int, bytes]:
        return await self._runtime.outgoing.calls.network.http(method, url, headers, body)

    async def locate(self, uri: str | AgentUri, options: Options, keyring: Keyring) -> Target:
        names, query = split(uri)
        if is_short(uri):
            names = self._neighbours.expand(names, self._neighbours.catalog.default_agent)
        principal = options.get("principal")

        def prepare(call: Call, skill: CompiledSkill | None) -> None:
            call.principal = Principal(principal) if isinstance(principal, str) else principal

        credentials = await keyring.for_origin(_ORIGIN)
        return self._neighbours.target(names, query, options.get("version"), credentials, prepare)

    async def resolve(self, uri: str | AgentUri, options: Options, keyring: Keyring) -> Resolution:
        target = await self.locate(uri, options, keyring)
        agent = self._runtime.catalog.find(target.agent, options.get("version") or target.version)
        descriptor = jsontext.loads(self._runtime.publisher.descriptor(agent).body)
        parsed = AgentUri.parse(f"agent://localhost{agent.path}" if is_short(uri) else uri)
        endpoints = (Endpoint("https", _ORIGIN + agent.path),)
        return Resolution(parsed, agent.key, target.skill, endpoints, _ORIGIN, descriptor, entry=target.entry)

    def forget(self, uri: str | AgentUri) -> None:
        """Nothing is cached."""


def _as_agents(given: Any) -> Any:
    """Marked skills, or a module of them, make an agent named `app`."""
    if isinstance(given, str):
        return load_agents(given)
    listed = list(given) if isinstance(given, Sequence) else [given]
    if listed and all(options_of(entry) is not None or ismodule(entry) for entry in listed):
        return Agent("app", skills=listed)
    return given


def _scripted(options: Options) -> Options:
    answers = options.get("answers")
    if answers is None:
        return options
    if isinstance(answers, str):
        raise TypeError("answers is a list, or a mapping from each question's text to its answer.")
    return {**options, "answers": None, "on_ask": _script(answers)}


def _script(answers: Sequence[Any] | Mapping[str, Any]) -> Callable[[Question], Any]:
    waiting = [] if isinstance(answers, Mapping) else list(answers)

    def answer(question: Question) -> Any:
        if waiting:
            return waiting.pop(0)
        if question.refusal is not None:
            raise question.refusal
        if isinstance(answers, Mapping) and question.text in answers:
            return answers[question.text]
        raise Problem.of(
            "input-required", f"The skill asks {question.text!r}, and `answers` has none for it."
        )

    return answer
