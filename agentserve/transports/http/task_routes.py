"""The task operations as HTTP routes."""

from __future__ import annotations

from typing import Any

from agentserve.core.calls import discard
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.replies import reply, respond
from agentserve.transports.http.requests import HttpRequest


def add_task_routes(app: HttpApp) -> None:
    async def listing(request: HttpRequest) -> None:
        operands: dict[str, Any] = {name: value for name, value in request.query if value}
        labels = (value.partition("=") for name, value in request.query if name == "label")
        await app.operate(request, "task.list", operands | {"labels": {key: text for key, _, text in labels}})

    async def task(request: HttpRequest) -> None:
        if request.scope["method"] != "DELETE":
            await app.operate(request, "task.get", request.scope["path_params"])
            return
        call = request.call(None, None, jsontext.dumps(request.scope["path_params"]))
        call.op = "task.delete"
        event = await app.dispatch(request, call, discard)
        await (reply(request, call, event) if event.problem else respond(request, 204, call.reply_meta))

    async def events(request: HttpRequest) -> None:
        if request.scope["method"] == "HEAD":  # a stream would never end
            await task(request)
            return
        # An EventSource that reconnects repeats its first URL, so the header is the newer of the two.
        after = request.headers.get("last-event-id") or dict(request.query).get("after") or 0
        await app.operate(
            request, "task.watch", {"after": after, **request.scope["path_params"]}, stream=True
        )

    async def answer(request: HttpRequest) -> None:
        body = jsontext.loads(await request.body(app.dispatcher.limits.max_message), "The body")
        if not isinstance(body, dict):
            raise Problem.of("malformed", 'The body of an answer is {"question": ID, "data": ...}.')
        await app.operate(request, "task.answer", body | request.scope["path_params"])

    async def cancel(request: HttpRequest) -> None:
        await app.operate(request, "task.cancel", request.scope["path_params"])

    app.route("/tasks", listing)
    app.route("/tasks/{task}", task, ["GET", "DELETE"])
    app.route("/tasks/{task}/events", events)
    app.route("/tasks/{task}/answer", answer, ["POST"])
    app.route("/tasks/{task}/cancel", cancel, ["POST"])
