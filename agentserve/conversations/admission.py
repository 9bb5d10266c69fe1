"""Gives a turn its place: a task's as it is stored, and a direct call's as it begins."""

from __future__ import annotations

import dataclasses

from agentserve.conversations import plan as plans
from agentserve.conversations.direct import Join
from agentserve.conversations.plan import Plan, marks_of, moved_on, settle_message
from agentserve.conversations.queue import TurnQueue
from agentserve.conversations.record import StoredConversation, Ticket
from agentserve.conversations.repository import encode_message
from agentserve.core import meta
from agentserve.core.blobs import Blob
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.conversation import TurnOptions
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.messages import FilePart, Message, Part, Text
from agentserve.core.problems import Problem
from agentserve.tasks import lifecycle
from agentserve.tasks.record import Change

_NO_FILE = "[A file was here, which is no longer stored.]"


class Admission:
    def __init__(self, dispatcher: Dispatcher, queue: TurnQueue) -> None:
        self._queue = queue
        self._repository = queue.repository
        self._dispatcher = dispatcher

    def stage(self, skill: CompiledSkill, inner: Handler) -> Handler:
        async def handle(call: Call, emit: Emit) -> Event:
            earlier = call.amend

            async def amend(change: Change) -> None:
                if earlier is not None:
                    await earlier(change)
                self._prepare(skill, call, change)

            call.amend = amend
            if call.turn_options is not None:
                await self._check_files(call, call.turn_options)
            return await inner(call, emit)

        return handle if skill.stateful else inner

    def joining(self, skill: CompiledSkill, call: Call, plan: Plan, message: Message | None) -> Join:
        async def join(stored: StoredConversation | None, ticket: Ticket) -> StoredConversation:
            stored = stored or self.blank(skill, call, plan)
            ticket.message, stored.skill, busy = marks_of(message), skill.id, skill.busy
            if not stored.queue or plan.after is None:  # `after` may name a reply that is still to come
                # If its id is in the queue, then it is a repeat of that or of nothing.
                queued = message is not None and stored.tickets_for(message.id)
                asked = dataclasses.replace(plan, regenerate=True) if queued else plan
                adds = await asked.base_in(self._repository, stored, message) == stored.messages
                if plan.retry and (queued or not adds) and any(one.base is None for one in stored.queue):
                    raise moved_on()
                if adds:
                    said = [*plan.seed_for(stored), *filter(None, [message])]
                    self._repository.check_room(stored, sum(len(encode_message(each)) for each in said))
                else:
                    busy = "interrupt"  # it replaces a stored message, and would drop what those turns add
            ancestors = call.meta.get(meta.TURNS, "").split(",")
            await self._queue.join(stored, ticket, busy, ancestors, plan.regenerate)
            return stored

        return join

    def blank(self, skill: CompiledSkill, call: Call, plan: Plan) -> StoredConversation:
        tenant = (call.principal and call.principal.tenant) or skill.agent.definition.tenant or ""
        now = self._repository.clock.now()
        return StoredConversation(plan.id, plan.owner, plan.agent, tenant, skill.id, now, now)

    async def _check_files(self, call: Call, options: TurnOptions) -> None:
        """A client's copy names stored files by id. It will go on naming one that is gone, so that is no refusal."""
        found: dict[str, Blob | None] = {}

        async def checked(part: Part) -> Part:
            if not (isinstance(part, FilePart) and isinstance(named := part.file, Blob)):
                return part
            if named.id not in found:
                try:
                    found[named.id] = await self._dispatcher.resources.file_store().get(call, named.id)
                except Problem as problem:
                    if problem.status != 404:
                        raise
                    found[named.id] = None
            blob = found[named.id]
            return Text(id=part.id, text=_NO_FILE) if blob is None else FilePart(id=part.id, file=blob)

        for message in [*options.instructions, *options.history]:
            if any(part.type == "file" for part in message.parts):
                message.parts = [await checked(part) for part in message.parts]

    def _prepare(self, skill: CompiledSkill, call: Call, change: Change) -> None:
        task, retried = change.task, change.entries.get(plans.ENTRY)
        plan = Plan.of(call, skill, task.owner) if retried is None else Plan.decode(retried)
        plan.asked, plan.retry = plan.asked or change.now, retried is not None
        plan.screened = bool(self._dispatcher.middleware_of(skill))
        message = settle_message(call, skill, self._dispatcher.limits.max_depth)
        change.entries |= {lifecycle.PARAMETERS: call.payload, plans.ENTRY: plan.encode()}
        if plan.stored:
            task.meta[meta.CONVERSATION] = plan.id
            if not skill.read_only:
                task.conversation, change.turn = plan.key, self.joining(skill, call, plan, message)
