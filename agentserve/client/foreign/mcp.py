"""The connector for MCP over streamable HTTP. Each call has a session of its own, so callers share nothing."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from agentserve.client.foreign import mcp_values as values
from agentserve.client.foreign.mcp_values import Json
from agentserve.client.foreign.web import (
    Exchange,
    Updates,
    Web,
    WebConnector,
    no_such_question,
    refuse_what_is_lacking,
    task_record,
)
from agentserve.client.messages import ClientRequest, Conversation, Update, bad_reply, naming
from agentserve.client.resolution import ForeignEndpoint
from agentserve.core.meta import CONVERSATION, asks_for_task
from agentserve.core.problems import MissingExtra, Problem, quoted, suggestion
from agentserve.core.values import jsontext
from agentserve.core.values.parameters import as_object
from agentserve.descriptors.reading.profiles import member

try:
    from agentserve.client.foreign.mcp_sessions import Session, session
except ImportError as error:
    raise Problem(
        501, str(MissingExtra("Calling an MCP server", "mcp", error)), code="missing-extra"
    ) from None

_IN_META = ("traceparent", "tracestate", "baggage", "idempotency-key", "timeout", CONVERSATION)
_NOT_HEADERS = ("prefer", "idempotency-key")
_FAREWELL_SECONDS = 2.0


async def describe(web: Web, url: str, headers: Mapping[str, str]) -> Json:
    """The server and its tools, in a descriptor's shape."""
    try:
        async with session(web, url, headers) as server:
            about, tools = server.about, await server.tools()
    except Problem as problem:
        if problem.code == "not-found":
            problem.detail = (
                f"There is no MCP server at {url}. The URI's path is the server's own, often /mcp, "
                f"and skill= (--skill) names the tool. {problem.detail}"
            )
        raise
    return {
        "name": about.get("name") or "mcp",
        "version": about.get("version") or "0.0.0",
        "description": about["description"],
        "transport": {"mcp": url},
        "skills": [values.skill_of(tool) for tool in tools],
    }


class McpConnector(WebConnector):
    """The endpoint's details may have `tools`, the names that the server has listed."""

    def __init__(self, endpoint: ForeignEndpoint, web: Web) -> None:
        self._endpoint = endpoint
        self._web = web

    async def open(self, request: ClientRequest) -> Conversation:
        refuse_what_is_lacking("MCP", request)
        if request.op == "call" and request.skill is None:
            listed = ", ".join(map(quoted, self._endpoint.details.get("tools", ())[:20]))
            hint = f" The server has {listed}." if listed else ""
            raise Problem.of("skill-not-found", f"Name the MCP tool to call, with skill= (--skill).{hint}")
        call = _McpCall(self._endpoint, self._web, request)
        return Exchange(call.updates(), "MCP", call.answer)


class _McpCall:
    """The SDK's session must begin and end in one task, so it gets its own, and a queue leads out of that."""

    def __init__(self, endpoint: ForeignEndpoint, web: Web, request: ClientRequest) -> None:
        self._endpoint = endpoint
        self._web = web
        self._request = request
        self._queue: asyncio.Queue[Update] = asyncio.Queue(1)
        self._answers: dict[str, asyncio.Queue[bytes]] = {}
        self._asked = 0
        self._ended = False

    async def updates(self) -> Updates:
        running = asyncio.create_task(self._run())
        try:
            while True:
                yield await self._queue.get()
        finally:
            try:
                if self._ended:  # it is closing its session
                    await asyncio.wait([running], timeout=_FAREWELL_SECONDS)
            finally:
                while running.cancel():  # the first lets the SDK tell the server
                    await asyncio.wait([running], timeout=_FAREWELL_SECONDS)

    def answer(self, question: str, data: bytes) -> None:
        if question in self._answers:
            self._answers[question].put_nowait(data)

    async def _run(self) -> None:
        request = self._request
        headers = {name: text for name, text in request.meta.items() if name not in _NOT_HEADERS}
        # A task's questions are answered later, by whoever has its id.
        answers = request.answers or request.op != "call" or asks_for_task(request.meta)
        try:
            async with session(
                self._web, self._endpoint.url, headers, self._elicit if answers else None
            ) as one:
                last = await (self._call(one) if request.op == "call" else self._operate(one))
                await self._queue.put(last)
                self._ended = True
        except Problem as problem:
            if not self._ended:
                self._ended = True
                await self._queue.put(Update("error", self._explained(problem)))

    async def _call(self, server: Session) -> Update:
        request = self._request
        if request.submitting and not server.has_tasks:
            detail = "The MCP server does not offer the tasks extension, so nothing was run. Use call()."
            raise Problem(501, detail, code="not-implemented")
        meta = {name: request.meta[name] for name in _IN_META if name in request.meta}
        report = self._report if request.eventful else None
        result = await server.call(request.skill or "", as_object(request.params), meta, report)
        if result.get("resultType") == "task":
            return Update("accepted", self._record(result))
        named = {CONVERSATION: member(result, "_meta", dict).get(values.CONVERSATION_KEY)}
        return naming(Update("result", values.value_of(result)), named)

    async def _report(self, progress: float, total: float | None, message: str | None) -> None:
        await self._queue.put(Update("progress", {"done": progress, "total": total, "message": message}))

    async def _elicit(self, params: Json) -> Json:
        self._asked += 1
        question = values.question_of(str(self._asked), params)
        if not self._request.answers:  # the tool was expected to become a task
            detail = f"The tool asks {question['text'][:200]!r}, and is not a task. Call it with on_ask=."
            await self._queue.put(Update("error", Problem.of("input-required", detail, question=question)))
            return {"action": "cancel"}
        answers = self._answers[question["id"]] = asyncio.Queue()
        await self._queue.put(Update("ask", question))
        while True:
            try:
                return values.response_to(question, jsontext.loads(await answers.get()))
            except Problem as refusal:
                await self._queue.put(Update("rejected", refusal))

    async def _operate(self, server: Session) -> Update:
        op, operands = self._request.op, self._request.operands or {}
        task_id = operands["task"]
        if op == "task.watch":
            return await self._watch(server, task_id)
        if op == "task.answer":
            question = self._record(await server.about_task("tasks/get", task_id))["question"]
            if question is None or operands.get("question") not in (None, question["id"]):
                raise no_such_question()
            response = values.response_to(question, jsontext.loads(operands.get("data", b"null")))
            await server.about_task("tasks/update", task_id, inputResponses={question["id"]: response})
        elif op == "task.cancel":
            await server.about_task("tasks/cancel", task_id)
        task = self._record(await server.about_task("tasks/get", task_id))
        if op == "task.cancel" and task["status"] in ("succeeded", "failed"):
            raise Problem.of("conflict", f"The task has already {task['status']}.")
        return Update("result", task)

    async def _watch(self, server: Session, task_id: str) -> Update:
        """MCP keeps no log of a task, so each change that a poll finds is an event."""
        before: Json = {}
        pause = 0.05
        while True:
            found = await server.about_task("tasks/get", task_id)
            task = self._record(found)
            if task["error"] is not None:
                return Update("error", Problem.from_dict(task["error"]), 1)
            if task["status"] == "succeeded":
                return Update("result", task["result"], 1)
            await self._queue.put(Update("heartbeat"))
            for kind, name in (("progress", "progress"), ("ask", "question")):
                if task[name] not in (None, before.get(name)):
                    pause = 0.05
                    await self._queue.put(Update(kind, task[name]))
            before = task
            # Most tasks are short, so the server's interval is reached by steps.
            pause = min(pause * 2000, max(member(found, "pollIntervalMs", int) or 1000, 50)) / 1000
            await asyncio.sleep(pause)

    def _record(self, task: Json) -> Json:
        state, words = task["status"], task.get("statusMessage")
        status, known = "running", dict[str, Any]()
        try:
            if state == "completed" and "result" in task:
                status, known = "succeeded", {"result": values.value_of(task["result"])}
            elif state == "failed":
                error = member(task, "error", dict)
                raise values.problem_of(error.get("code", 0), error.get("message", ""), error.get("data"))
            elif state == "cancelled":
                raise Problem.of("cancelled", words or "The task was cancelled.")
            elif state == "input_required" and task.get("inputRequests"):
                name, asked = next(iter(task["inputRequests"].items()))
                if asked["method"] != "elicitation/create":
                    raise bad_reply(f"The task needs {quoted(asked['method'])}, which was not offered.")
                status, known = "input-required", {"question": values.question_of(name, asked["params"])}
            elif words:
                known = {"progress": {"done": 0, "total": None, "message": words}}
        except Problem as problem:
            status, known = "cancelled" if state == "cancelled" else "failed", {"error": problem.to_dict()}
        record: Json = task_record(task["taskId"], self._request.agent, self._request.skill, status, **known)
        return record

    def _explained(self, problem: Problem) -> Problem:
        """MCP has no error of its own for a tool or a task that is not there."""
        request, tools = self._request, self._endpoint.details.get("tools")
        if problem.code not in ("tool-error", "invalid-input"):
            return problem
        if request.op != "call":
            ours = "errors" in problem.extensions or request.op == "task.answer"
            return problem if ours else Problem.of("task-not-found", problem.detail)
        if problem.detail.startswith("Unknown tool") or (tools is not None and request.skill not in tools):
            hint = suggestion(request.skill or "", tools or ())
            return Problem.of("skill-not-found", f"The MCP server has no tool {quoted(request.skill)}.{hint}")
        return problem
