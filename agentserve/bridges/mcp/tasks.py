"""The tasks extension, on the dispatcher's task operations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY

from agentserve.bridges.mcp.asking.questions import DECLINED, Inquiry
from agentserve.bridges.mcp.asking.suspended_calls import responses_of
from agentserve.bridges.mcp.relay import Relay
from agentserve.bridges.mcp.request import TASKS_EXTENSION, McpRequest, Message
from agentserve.bridges.mcp.results import Result, tool_error
from agentserve.bridges.mcp.toolbox import Toolbox
from agentserve.bridges.mcp.tools import Tool
from agentserve.bridges.mcp.wire.messages import protocol_error
from agentserve.core.calls import Event, discard
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.problems import Problem, quoted

_POLL_MS = 1000
_STATUSES = {
    "input-required": "input_required",
    "succeeded": "completed",
    "failed": "completed",  # the tool ran, and its result is an error
    "cancelled": "cancelled",
}
# The server's own failures, which the extension keeps apart from a tool's.
_SERVER_FAULTS = ("internal", "interrupted")


async def operate(dispatcher: Dispatcher, exchange: McpRequest, op: str, **operands: Any) -> Any:
    """The result of one of the dispatcher's operations. Raises its problem."""
    event = await dispatcher.dispatch(exchange.operation(op, **operands), discard)
    if event.problem is not None:
        exchange.note_challenge(event.problem)
        raise event.problem
    return event.value


def inquiry_of(question: Mapping[str, Any]) -> Inquiry:
    return Inquiry(question["text"], question["schema"])


def task_created(task: Message) -> Result:
    return {"resultType": "task", **_summary(task)}


class TaskMethods:
    def __init__(self, dispatcher: Dispatcher, toolbox: Toolbox) -> None:
        self._dispatcher = dispatcher
        self._tools = {(tool.skill.agent.key, tool.skill.id): tool for tool in toolbox.tools.values()}

    async def get(self, exchange: McpRequest) -> Result:
        task, tool = await self._find(exchange)
        found = _summary(task)
        if question := task.get("question"):
            return found | {"inputRequests": {question["id"]: inquiry_of(question).request()}}
        if found["status"] != "completed":
            return found
        problem = Problem.from_dict(task["error"]) if task.get("error") else None
        if problem is not None and problem.code in _SERVER_FAULTS:
            error = {"code": INTERNAL_ERROR, "message": problem.detail, "data": problem.to_dict()}
            return found | {"status": "failed", "statusMessage": problem.detail, "error": error}
        last = Event.error(problem) if problem else Event.of("result", task.get("result"))
        return found | {
            "result": {"resultType": "complete", **await self._result(exchange, task, tool, last)}
        }

    async def update(self, exchange: McpRequest) -> Result:
        """A response to a question that is no longer open is ignored. A declined one cancels the task."""
        task, _ = await self._find(exchange)
        question, responses = task.get("question"), responses_of(exchange)
        if question and question["id"] in responses:
            try:
                answer = inquiry_of(question).answer(responses[question["id"]])
                await self._operate(exchange, "task.answer", question=question["id"], data=answer)
            except Problem as problem:
                if problem.code == DECLINED:
                    return await self.cancel(exchange)
                if problem.code != "conflict":
                    raise
        return {}

    async def cancel(self, exchange: McpRequest) -> Result:
        await self._find(exchange)
        try:
            await self._operate(exchange, "task.cancel")
        except Problem as problem:
            if problem.code != "conflict":  # it has ended already
                raise
        return {}

    async def _find(self, exchange: McpRequest) -> tuple[Message, Tool]:
        if not exchange.has_tasks:
            needed: Message = {"requiredCapabilities": {"extensions": {TASKS_EXTENSION: {}}}}
            raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, "This needs the tasks extension.", needed)
        task = await self._operate(exchange, "task.get")
        tool = self._tools.get((task["agent"], task["skill"]))
        if tool is None:
            problem = Problem.of("task-not-found", f"No tool here has the task {quoted(task['id'])}.")
            raise protocol_error(problem, INVALID_PARAMS)
        return task, tool

    async def _operate(self, exchange: McpRequest, op: str, **operands: Any) -> Any:
        task_id = (exchange.params or {})["taskId"]
        return await operate(self._dispatcher, exchange, op, task=task_id, **operands)

    async def _result(self, exchange: McpRequest, task: Message, tool: Tool, last: Event) -> Result:
        relay = Relay(tool, None, self._dispatcher.limits.max_message)
        if tool.yields:  # its chunks are in its log
            watch = exchange.operation("task.watch", task=task["id"], after=0)
            last = await self._dispatcher.dispatch(watch, relay.emit)
            if last.problem is not None and last.seq is None:
                if last.problem.code != "too-large":
                    raise last.problem
                return tool_error(last.problem)
        return relay.result(last)


def _summary(task: Message) -> Result:
    summary = {
        "taskId": task["id"],
        "status": _STATUSES.get(task["status"], "working"),
        "createdAt": task["created"],
        "lastUpdatedAt": task["updated"],
        "ttlMs": None,  # a task is kept from its end, so no time from its creation is known
        "pollIntervalMs": _POLL_MS,
    }
    progress = task.get("progress")
    if progress and summary["status"] == "working":
        count = f"{progress['done']}/{progress['total']}" if progress.get("total") else str(progress["done"])
        summary["statusMessage"] = f"{count} {progress.get('message') or ''}".rstrip()
    return summary
