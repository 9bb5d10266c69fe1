"""A task for a client without the tasks extension: its request stays open, as for any other tool."""

from __future__ import annotations

import asyncio
import contextlib
import re
from typing import Any

from agentserve.bridges.mcp.asking.questions import DECLINED, Asker
from agentserve.bridges.mcp.asking.suspended_calls import input_required, responses_of, unknown_state
from agentserve.bridges.mcp.relay import Relay
from agentserve.bridges.mcp.request import McpRequest, Message
from agentserve.bridges.mcp.results import Result
from agentserve.bridges.mcp.tasks import inquiry_of, operate
from agentserve.core.calls import Call, Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import Problem

# A `requestState` that names a task and the last event that was seen, so that any worker can go on.
TASK_STATE = "task."
_STATE = re.compile(r"task\.(\w+)\.([0-9]{1,18})")


class McpFollower:
    _task: str
    _watch: Call

    def __init__(self, dispatcher: Dispatcher, exchange: McpRequest, relay: Relay, asker: Asker) -> None:
        self._dispatcher = dispatcher
        self._exchange = exchange
        self._relay = relay
        self._asker = asker
        self._seen = 0
        self._round: Result | None = None
        self._asking: set[asyncio.Task[None]] = set()

    async def follow(self, task_id: str) -> Result:
        self._task = task_id
        self._watch = self._exchange.operation("task.watch", task=task_id, after=0)
        self._exchange.on_stop(self._watch.cancel)
        try:
            last = await self._dispatcher.dispatch(self._watch, self._emit)
        finally:
            await self._stop_asking()
        if self._round is not None and not self._exchange.stopped:
            return self._round
        return await self._end(last)

    async def resume(self, state: str) -> Result:
        """Carry on with the request that brings the answer to a question."""
        match, skill = _STATE.fullmatch(state), self._relay.tool.skill
        if match is None:
            raise unknown_state()
        self._task, self._seen = match[1], int(match[2])
        try:
            task = await self._operate("task.get")
        except Problem as problem:
            raise unknown_state() if problem.status == 404 else problem from None
        if (task["agent"], task["skill"]) != (skill.agent.key, skill.id):
            raise unknown_state()
        question, responses = task.get("question"), responses_of(self._exchange)
        if question and question["id"] in responses:
            try:
                await self._answer(question, inquiry_of(question).answer(responses[question["id"]]))
            except Problem as problem:
                if problem.status == 400:
                    return self._ask_in_round(question, problem)
                return await self._end(Event.error(problem))
        return await self.follow(self._task)

    async def _emit(self, event: Event) -> None:
        if event.kind == "ask":
            self._seen = max(self._seen, event.seq or 0)
            await self._consider(event.value)
        elif event.seq is not None and event.seq <= self._seen:
            self._relay.gather(event)
        else:
            await self._relay.emit(event)

    async def _consider(self, question: Message) -> None:
        still_open = (await self._operate("task.get")).get("question")
        if not still_open or still_open["id"] != question["id"]:
            return
        inquiry = inquiry_of(question)
        if not self._exchange.offers(inquiry.capability):
            raise inquiry.unanswerable()
        if self._exchange.modern:
            self._round = self._ask_in_round(question)
            raise Problem.of("input-required", "The task has a question.")
        await self._stop_asking()
        # Beside the watch, which must still see the task end or the question be answered elsewhere.
        self._asking.add(asyncio.create_task(self._ask_in_session(question)))

    def _ask_in_round(self, question: Message, refusal: Problem | None = None) -> Result:
        request = inquiry_of(question).request(refusal)
        return input_required({question["id"]: request}, f"{TASK_STATE}{self._task}.{self._seen}")

    async def _ask_in_session(self, question: Message) -> None:
        try:
            await self._asker.settle(inquiry_of(question), lambda answer: self._answer(question, answer))
        except Problem as problem:
            self._watch.cancel(problem)

    async def _stop_asking(self) -> None:
        asking, self._asking = self._asking, set()
        for one in asking:
            one.cancel()
        if asking:
            await asyncio.wait(asking)

    async def _answer(self, question: Message, answer: Any) -> None:
        try:
            await self._operate("task.answer", question=question["id"], data=answer)
        except Problem as problem:
            if problem.code != "conflict":  # someone else was quicker, or the question expired
                raise

    async def _end(self, last: Event) -> Result:
        if last.problem is None or last.seq is not None:
            return self._relay.result(last)
        # Only the following has ended, and not the task.
        problem = Problem.from_dict(last.problem.to_dict() | {"task": self._task})
        if self._exchange.withdrawn or problem.code == DECLINED:
            with contextlib.suppress(Problem):
                await self._operate("task.cancel")
        else:
            problem.extensions.pop("retry_after", None)  # another call would start another task
            problem.detail += f" The work goes on as the task {self._task}; do not start it again."
        return self._relay.result(Event.error(problem))

    async def _operate(self, op: str, **operands: Any) -> Any:
        return await operate(self._dispatcher, self._exchange, op, task=self._task, **operands)
