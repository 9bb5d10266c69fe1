"""Runs a call to a stateful skill as a turn: reads what came before, and saves what it adds."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from agentserve.conversations.admission import Admission
from agentserve.conversations.direct import DirectHold, interrupted, lost
from agentserve.conversations.plan import HEARD, Plan, settle_message
from agentserve.conversations.queue import TurnQueue
from agentserve.conversations.record import StoredConversation
from agentserve.conversations.repository import Addition, encode_message
from agentserve.conversations.state import EMPTY, StateModel
from agentserve.conversations.task_turns import TaskTurns, ticket_id
from agentserve.conversations.turn import ActiveTurn, Speech
from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.messages import ID_SOURCE, Message
from agentserve.core.problems import Problem
from agentserve.tasks.attempt import Attempt, patiently
from agentserve.tasks.repository import refusing_outages
from agentserve.tasks.workflow.journal import TaskJournal

T = TypeVar("T")

# A task's entry: what its first attempt found, where a later one could find something else.
_START = "start:turn"
_LONGEST_ANCESTRY = 64 * 17


class Turns:
    """Raises DefinitionError for a type of state that cannot be used."""

    def __init__(self, dispatcher: Dispatcher, queue: TurnQueue) -> None:
        self.queue = queue
        self.limits = dispatcher.limits
        self.admission = Admission(dispatcher, queue)
        self.middleware_of = dispatcher.middleware_of
        self.tasks = TaskTurns(queue)
        stateful = {skill.agent for skill in dispatcher.catalog.skills() if skill.stateful}
        self.models = {agent: StateModel(agent) for agent in stateful}
        queue.repository.tasks.turn_writer = self.tasks.write
        dispatcher.stages.append(self.admission.stage)
        dispatcher.run_stages.append(self._stage)

    def _stage(self, skill: CompiledSkill, inner: Handler) -> Handler:
        async def handle(call: Call, emit: Emit) -> Event:
            task_id = call.task_id
            plan = await patiently(lambda: self.tasks.plan_of(task_id)) if task_id else None
            return await _Run(self, skill, inner, call, emit, plan or Plan.of(call, skill)).run()

        return handle if skill.stateful else inner


class _Run:
    def __init__(
        self, turns: Turns, skill: CompiledSkill, inner: Handler, call: Call, emit: Emit, plan: Plan
    ) -> None:
        self._turns = turns
        self._repository = turns.queue.repository
        self._skill = skill
        self._model = turns.models[skill.agent]
        self._inner = inner
        self._call = call
        self._emit = emit
        self._plan = plan
        self._attempt = call.journal.attempt if isinstance(call.journal, TaskJournal) else None
        self._message = settle_message(call, skill, turns.limits.max_depth)
        self._heard = not turns.middleware_of(
            skill
        )  # or else a stopped turn might keep what one would refuse
        self._speech = Speech(call, self._message, emit, turns.limits.max_message) if self._message else None

    async def run(self) -> Event:
        call, plan, attempt = self._call, self._plan, self._attempt
        if not plan.stored:
            return await self._invoke(await self._begin(None, 0, plan.history))
        call.meta = {**call.meta, meta.CONVERSATION: plan.id}
        call.reply_meta = {**call.reply_meta, meta.CONVERSATION: plan.id}
        if call.fetch:  # its URL is the same in every conversation
            call.reply_meta = {**call.reply_meta, "cache-control": "no-store"}
        if (shared := self._shared_turn()) is not None:
            return await self._within(shared)
        if self._skill.read_only:
            return await self._invoke(await self._snapshot())
        if attempt is not None and attempt.task.conversation is not None:
            return await self._as_task(attempt)
        return await self._directly()  # also a task from before its skill was stateful

    def _shared_turn(self) -> ActiveTurn | None:
        above = self._call.parent
        while above is not None:
            if isinstance(turn := above.turn, ActiveTurn) and turn.writes and turn.plan.key == self._plan.key:
                return turn if turn.model is self._model and not above.finished else None
            above = above.parent
        return None

    async def _within(self, shared: ActiveTurn) -> Event:
        """A chat that another calls is part of that one's reply, and so adds nothing itself."""
        if self._skill.read_only:
            return await self._invoke(self._turn(shared.state_now() or EMPTY, shared.messages))
        event = await self._invoke(shared)
        if event.kind == "result" and shared.plan.parameter is None:
            shared.add(*self._said(event.data))
        return event

    async def _snapshot(self) -> ActiveTurn:
        load = functools.partial(self._repository.load, self._plan.key)
        while True:
            stored = await self._read(load)
            turn = await self._begin(stored, stored.messages if stored else 0, ())
            if stored is None or self._attempt is not None:
                return turn
            if (now := await self._read(load)) is not None and now.saved == stored.saved:
                return turn  # no turn was saved between the reads

    async def _as_task(self, attempt: Attempt) -> Event:
        stored = await self._read(lambda: self._repository.load(self._plan.key))
        ticket = stored and stored.ticket(ticket_id(attempt.task.id))
        if stored is None or ticket is None or ticket is not stored.queue[0]:
            if not attempt.cancelled:
                raise lost()
            return await self._invoke(await self._begin(None, 0, ()))  # it may still have clean-up to do
        base = await self._base(stored) if ticket.base is None else ticket.base
        turn = await self._begin(stored, base, seed := self._plan.seed_for(stored), ticket.id)
        event = await self._invoke(turn)
        if event.kind == "result" and self._call.stopped is None:
            addition = turn.addition(base, seed, self._said(event.data))
            # On a copy, so that a turn which cannot fit fails here, and not in its task's last write.
            await self._read(lambda: self._repository.add(copy.deepcopy(stored), addition, None))
            attempt.turn = addition
        return event

    async def _directly(self) -> Event:
        call, turns = self._call, self._turns
        await self._repository.store.presence.start(turns.queue.policy.lease)
        hold = DirectHold(turns.queue, call, self._plan)
        async with hold.holding(
            turns.admission.joining(self._skill, call, self._plan, self._message)
        ) as stored:
            base, seed = await self._base(stored), self._plan.seed_for(stored)
            try:
                if hold.ticket.stop:
                    call.stopped = call.stopped or interrupted()
                    raise call.stopped
                turn = await self._begin(stored, base, seed, hold.ticket.id)
                event = await self._invoke(turn)
                if call.stopped is not None:
                    raise asyncio.CancelledError
            except BaseException:
                stopped = call.stopped is not None and call.stopped.code == "cancelled"
                if stopped and self._speech is not None and self._heard and self._attempt is None:
                    await hold.save_stopped(Addition(base, seed, self._said(None)))
                raise
            if event.kind == "result":
                recording = call.recording and functools.partial(call.recording, event)
                await hold.save(turn.addition(base, seed, self._said(event.data)), recording)
            return event

    async def _base(self, stored: StoredConversation) -> int:
        return await self._read(lambda: self._plan.base_in(self._repository, stored, self._message))

    async def _begin(
        self, stored: StoredConversation | None, base: int, seed: Sequence[Message], ticket: str | None = None
    ) -> ActiveTurn:
        """With a `ticket`, the turn holds the conversation."""
        repository, call, history = self._repository, self._call, [*seed]
        state = await self._read(lambda: repository.state(stored)) if stored else None
        if self._attempt is not None and (ticket is None or (state is None and self._model.declared)):
            base, state = await self._as_first_found(self._attempt, base, state)
        if stored is not None:
            most = self._skill.history
            history = await self._read(lambda: repository.history(stored, base, most)) or _latest(seed, most)
        turn = self._turn(state, [*self._plan.instructions, *history])
        if ticket is not None:
            turn.writes = True
            ancestry = ",".join(filter(None, [call.meta.get(meta.TURNS), ticket]))
            call.meta = {**call.meta, meta.TURNS: ancestry[-_LONGEST_ANCESTRY:]}
        if isinstance(call.journal, TaskJournal):
            call.journal.shared = turn
        turn.is_new = stored is None or not stored.state_size
        return turn

    async def _as_first_found(self, attempt: Attempt, base: int, state: bytes | None) -> tuple[int, bytes]:
        """Other turns do not wait for a reader, and a new state's defaults may be random."""
        if attempt.task.attempt > 1 and (first := await attempt.entry(_START)) is not None:
            number, _, found = first.partition(b" ")
            base, state = min(base, int(number)), found if state else self._model.refitted(found)
            if state == found:
                return base, state
        state = state or self._model.initial()
        entries = {_START: b"%d %b" % (base, state)}
        attempt.post(lambda change: change.entries.update(entries))
        return base, state

    def _turn(self, state: bytes | None, history: Sequence[Message]) -> ActiveTurn:
        task = self._attempt and self._attempt.task
        name = (task.origin or task.id) if task else self._call.request_id
        return ActiveTurn(self._call, name, self._plan, self._model, state or EMPTY, history)

    async def _invoke(self, turn: ActiveTurn) -> Event:
        call = self._call
        try:
            for model in self._skill.signature.needs.state_models():
                turn.conversation(model)  # here, so that no dependency is opened if the state does not fit
        except Problem:
            if (attempt := self._attempt) is not None and attempt.task.resumable:
                await attempt.on_misfit()
                if attempt.suspended:
                    raise asyncio.CancelledError from None
            raise
        call.turn, call.on_message = turn, self._hear if self._speech else None
        token = ID_SOURCE.set(turn.new_id)
        try:
            return await self._inner(call, self._speech.emit if self._speech else self._emit)
        finally:
            ID_SOURCE.reset(token)

    def _hear(self, message: Message) -> None:
        assert self._speech is not None
        if self._attempt is not None and self._plan.screened:
            entries = {HEARD: encode_message(message)}
            self._attempt.post(lambda change: change.entries.update(entries))
        self._heard, self._speech.message = True, message

    def _said(self, result: bytes | None) -> list[Message]:
        return self._speech.said(result) if self._speech else []

    async def _read(self, use_store: Callable[[], Awaitable[T]]) -> T:
        if self._attempt is not None:
            return await patiently(use_store)
        with refusing_outages():
            return await use_store()


def _latest(messages: Sequence[Message], most: int) -> list[Message]:
    start = max(0, len(messages) - most)
    while 0 < start < len(messages) and messages[start].role != "user":
        start += 1
    return [*messages[start:]]
