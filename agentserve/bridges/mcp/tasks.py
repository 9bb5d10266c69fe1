"""The tasks extension, on the dispatcher's task operations."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY

from agentserve.bridges.mcp.asking.questions import DECLINED, Inquiry
from agentserve.bridges.mcp.asking.suspended_calls import responses_of
from agentserve.bridges.mcp.conversations import TaskConversation
from agentserve.bridges.mcp.messages import protocol_error
from agentserve.bridges.mcp.relay import Relay
from agentserve.bridges.mcp.request import TASKS_EXTENSION, McpRequest, Message
from agentserve.bridges.mcp.results import Result, tool_error
from agentserve.bridges.mcp.tools import Tool, Toolbox
from agentserve.bridges.waiting import approval_message, waiting_message
from agentserve.core.calls import Event
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.dispatch.following import FollowedTask, owners_question
from agentserve.core.problems import Problem, quoted

_POLL_SECONDS = 1.0
_WAITING_POLL_SECONDS = 5.0  # for a signal, another task or an approver
_LONGEST_POLL_SECONDS = 30.0  # another branch of the skill, or a cancel, may end a sleep early
_STATUSES = {
    "succeeded": "completed",
    "failed": "completed",  # the tool ran, and its result is an error
    "cancelled": "cancelled",
}
# The server's own failures, which the extension keeps apart from a tool's.
_SERVER_FAULTS = ("internal", "interrupted")


def inquiry_of(question: Mapping[str, Any]) -> Inquiry:
    return Inquiry(question["text"], question["schema"])


def task_created(task: Message, now: float) -> Result:
    return {"resultType": "task", **_summary(task, now)}


class TaskMethods:
    def __init__(self, dispatcher: Dispatcher, toolbox: Toolbox, conversation_of: TaskConversation) -> None:
        self._conversation_of = conversation_of
        self._dispatcher = dispatcher
        self._tools = {(tool.skill.agent.key, tool.skill.id): tool for tool in toolbox.tools.values()}

    async def get(self, exchange: McpRequest) -> Result:
        followed, task, tool = await self._find(exchange)
        found = _summary(task, self._dispatcher.resources.clock.now())
        if question := owners_question(task):
            return found | {"inputRequests": {question["id"]: inquiry_of(question).request()}}
        if found["status"] != "completed":
            return found
        problem = Problem.from_dict(task["error"]) if task.get("error") else None
        if problem is not None and problem.code in _SERVER_FAULTS:
            error = {"code": INTERNAL_ERROR, "message": problem.detail, "data": problem.to_dict()}
            return found | {"status": "failed", "statusMessage": problem.detail, "error": error}
        last = Event.error(problem) if problem else Event.of("result", task.get("result"))
        return found | {"result": {"resultType": "complete", **await self._result(followed, tool, last)}}

    async def update(self, exchange: McpRequest) -> Result:
        """A response to a question that is no longer open is ignored. A declined one cancels the task."""
        followed, task, _ = await self._find(exchange)
        question, responses = task.get("question"), responses_of(exchange)
        if question and question["id"] in responses:
            try:
                await followed.answer(question["id"], inquiry_of(question).answer(responses[question["id"]]))
            except Problem as problem:
                if problem.code != DECLINED:
                    raise
                await followed.cancel()
        return {}

    async def cancel(self, exchange: McpRequest) -> Result:
        followed, _, _ = await self._find(exchange)
        await followed.cancel()
        return {}

    async def _find(self, exchange: McpRequest) -> tuple[FollowedTask, Message, Tool]:
        if not exchange.has_tasks:
            needed: Message = {"requiredCapabilities": {"extensions": {TASKS_EXTENSION: {}}}}
            raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, "This needs the tasks extension.", needed)
        followed = FollowedTask(exchange.follow_ups(self._dispatcher), (exchange.params or {})["taskId"])
        task = await followed.get()
        tool = self._tools.get((task["agent"], task["skill"]))
        if tool is None:
            problem = Problem.of("task-not-found", f"No tool here has the task {quoted(task['id'])}.")
            raise protocol_error(problem, INVALID_PARAMS)
        return followed, task, tool

    async def _result(self, followed: FollowedTask, tool: Tool, last: Event) -> Result:
        relay = Relay(tool, None, self._dispatcher.limits.max_message)
        if tool.skill.stateful:
            relay.conversation = await self._conversation_of(followed.id)
        if tool.gathers:  # its chunks are in its log
            last = await followed.watch(relay.emit)
            if last.problem is not None and last.seq is None:
                if last.problem.code != "too-large":
                    raise last.problem
                return tool_error(last.problem)
        return relay.result(last)


def _summary(task: Message, now: float) -> Result:
    summary = {
        "taskId": task["id"],
        "status": "input_required" if owners_question(task) else _STATUSES.get(task["status"], "working"),
        "createdAt": task["created"],
        "lastUpdatedAt": task["updated"],
        "ttlMs": None,  # a task is kept from its end, so no time from its creation is known
        "pollIntervalMs": round(1000 * _poll_seconds(task, now)),
    }
    if summary["status"] == "working" and (message := _status_message(task)):
        summary["statusMessage"] = message
    return summary


def _status_message(task: Message) -> str | None:
    if question := task.get("question"):
        return approval_message(question)
    parts = []
    if progress := task.get("progress"):
        count = f"{progress['done']}/{progress['total']}" if progress.get("total") else str(progress["done"])
        parts.append(f"{count} {progress.get('message') or ''}".rstrip())
    if waiting := task.get("waiting"):
        parts.append(waiting_message(waiting))
    return "\n".join(parts)


def _poll_seconds(task: Message, now: float) -> float:
    """A wait that is young is often short, so it is polled as work is."""
    waiting = task.get("waiting")
    if owners_question(task) or not (waiting or task.get("question")):
        return _POLL_SECONDS
    if waiting and waiting["for"] in ("sleep", "retry"):
        seconds = min(datetime.fromisoformat(waiting["until"]).timestamp() - now, _LONGEST_POLL_SECONDS)
    else:
        seconds = min((now - datetime.fromisoformat(task["updated"]).timestamp()) / 10, _WAITING_POLL_SECONDS)
    return max(seconds, _POLL_SECONDS)
