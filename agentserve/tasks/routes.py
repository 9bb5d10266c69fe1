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
}
