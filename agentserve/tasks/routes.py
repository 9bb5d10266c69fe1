"""The HTTP routes of the task operations, apart from their handlers so that a client can load them alone."""

from __future__ import annotations

from agentserve.core.operations import Route

ROUTES = {
    "task.list": Route("GET", "/tasks", pairs={"label": "labels"}, id="tasks:list"),
    "task.get": Route("GET", "/tasks/{task}", headers={"Prefer": None}, id="tasks:get"),
    "task.delete": Route("DELETE", "/tasks/{task}", 204, id="tasks:delete"),
    # An EventSource that reconnects repeats its first URL, so the header is the newer of the two.
    "task.watch": Route("GET", "/tasks/{task}/events", headers={"Last-Event-ID": "after"}, id="tasks:events"),
    "task.answer": Route("POST", "/tasks/{task}/answer", id="tasks:answer"),
    "task.cancel": Route("POST", "/tasks/{task}/cancel", id="tasks:cancel"),
    "task.signal": Route(
        "POST", "/tasks/{task}/signal", headers={"Idempotency-Key": None}, id="tasks:signal"
    ),
    "task.steps": Route("GET", "/tasks/{task}/steps", id="tasks:steps"),
    "task.retry": Route("POST", "/tasks/{task}/retry", headers={"Idempotency-Key": None}, id="tasks:retry"),
    "question.list": Route("GET", "/-/questions", id="questions:list"),
}
