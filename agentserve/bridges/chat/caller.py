"""One HTTP request from a front end, and the calls that it makes on the dispatcher."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from agentserve.bridges.chat.following import ChatCall
from agentserve.bridges.chat.skills import find_chat_skill
from agentserve.bridges.framing import json_body
from agentserve.conversations.plan import SHORTEST_ANONYMOUS_ID
from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, discard
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.screening import screen_gates
from agentserve.core.dispatch.versions import select_agent
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.core.values.decoder import reader_for
from agentserve.tasks import idempotency
from agentserve.transports.http.requests import HttpRequest

T = TypeVar("T")

# In the memory budget. A message is read as JSON, as a model and as parameters, and is kept with its task.
_WEIGHT = 2
# The protocol decides these, and not the client's headers.
_NOT_PASSED_ON = ("accept", idempotency.HEADER, "prefer", "sessionid", "x-session-id", meta.CONVERSATION)
# These members of a request say how its reply is to be sent, so a repeat may change them.
_NOT_COMPARED = ("stream", "stream_options", "runId")


class Caller:
    """Its calls share one request id and one verdict on the credentials, which may be good only once."""

    skill: CompiledSkill  # once admitted

    def __init__(self, http: HttpRequest, dispatcher: Dispatcher, transport: str) -> None:
        self.http = http
        self.dispatcher = dispatcher
        self.headers: dict[str, str] = {}  # for the response
        self.gone = False
        self._meta = {name: text for name, text in http.headers.items() if name not in _NOT_PASSED_ON}
        self._own = own = http.call(None, None)  # stands for the request, also in the record of a refusal
        own.transport, own.meta = transport, self._meta
        self._current: Call | None = None

    async def admit(self, agent: str | None, version: str | None, skill: str | None) -> CompiledSkill:
        """Finds the chat skill, and raises unless the caller may call it."""

        async def check(call: Call) -> None:
            call.agent, call.version, call.principal = agent, version, None
            found = select_agent(self.dispatcher.catalog, call)
            try:
                self.skill = call.target = find_chat_skill(found, skill)
            except Problem:
                if found.private:  # or the refusal would name its skills to anyone
                    await found.gate.admit(call)
                raise
            call.agent, call.skill = found.key, self.skill.id
            await self.skill.gate.admit(call)

        await self._screen(check)
        return self.skill

    async def read(self, model: type[T]) -> T:
        """The body. Where that names the skill, a large one is read only for a caller whom some skill knows."""
        catalog, resources = self.dispatcher.catalog, self.dispatcher.resources
        if self.http.screened is None and self.http.is_upload:
            await self._screen(lambda call: screen_gates(call, (skill.gate for skill in catalog.skills())))
        body = await json_body(self.http, resources, _WEIGHT)
        value: T = reader_for(model).read(body, "The request", resources.limits.max_depth)
        if idempotency.HEADER in self.http.headers:
            self.take_fingerprint(jsontext.loads(body))
        return value

    def take_fingerprint(self, body: Mapping[str, Any]) -> None:
        compared = {name: value for name, value in body.items() if name not in _NOT_COMPARED}
        address = self.http.scope["path_params"]["rest"]
        self._own.fingerprint = idempotency.digest([self._own.transport, address, compared])

    def call(self, payload: bytes, more: Mapping[str, str] = {}) -> ChatCall:
        """To the skill. It alone has the request's idempotency key."""
        call, own = self._call(payload, {**self._meta, **more, **self._key()}), self._own
        call.skill, call.version, call.fingerprint = own.skill, own.version, own.fingerprint
        return call

    def operation(self, op: str, **operands: Any) -> ChatCall:
        call = self._call(jsontext.dumps(operands), self._meta)
        call.op, call.principal = op, self._own.principal
        return call

    async def operate(self, op: str, **operands: Any) -> Any:
        """Its result. Raises its problem."""
        event = await self.dispatch(self.operation(op, **operands), brief=True)
        if event.problem is not None:
            raise event.problem
        return event.value

    async def dispatch(self, call: Call, emit: Emit = discard, brief: bool = False) -> Event:
        """Unless it is `brief`, the call is cancelled if the client goes away."""
        if not brief:
            self._current = call
            if self.gone:
                call.cancel()
        if self.http.claim is not None:
            self.http.claim.calls.append(call)
        event = await self.dispatcher.dispatch(call, emit)
        if call.op == "call":
            self.headers |= call.reply_meta
        return event

    def leave(self) -> None:
        """The client has gone."""
        self.gone = True
        if self._current is not None:
            self._current.cancel()

    def refusal(self, problem: Problem) -> Event:
        """The request's last event, which is on record once."""
        return Event.error(problem) if problem.instance else self.dispatcher.refuse(self._own, problem)

    def _key(self) -> dict[str, str]:
        if (key := idempotency.given_key(self.http.headers)) is None:
            return {}
        if self._own.principal is None and len(key) < SHORTEST_ANONYMOUS_ID:
            raise Problem.of(
                "malformed",
                "Whoever repeats an anonymous caller's Idempotency-Key is given its turn, so it takes at least "
                f"{SHORTEST_ANONYMOUS_ID} characters. Use a random one.",
            )
        return {idempotency.HEADER: self.http.headers[idempotency.HEADER]}

    def _call(self, payload: bytes, given: Mapping[str, str]) -> ChatCall:
        own = self._own
        call = ChatCall(own.agent, None, payload, given, own.transport, own.peer)
        call.base_url, call.resource = own.base_url, own.resource
        call.screened, call.request_id = own, own.request_id
        return call

    async def _screen(self, check: Callable[[Call], Awaitable[None]]) -> None:
        known = self._own.verdicts or {}

        def remembering(call: Call) -> Awaitable[None]:
            call.verdicts = known
            return check(call)

        await self.http.screen(self._own, remembering, self.dispatcher.limits)
