"""Callers of draft -01."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from agentserve.core.calls import Call
from agentserve.core.operations import Route
from agentserve.server.runtime import Runtime
from agentserve.tasks.record import Task
from agentserve.transports.draft01 import capabilities, routes, state
from agentserve.transports.draft01.jsonrpc import JsonRpcSession
from agentserve.transports.websocket import WebSocketEndpoint

_LONGEST_KEPT = 8192


def install(runtime: Runtime) -> None:
    app, dispatcher, publisher = runtime.http, runtime.dispatcher, runtime.publisher
    for skill in runtime.catalog.skills():
        capabilities.behaviour(skill)  # a wrong value stops start-up, not the first reader
    publisher.amendments.append(capabilities.add_capabilities)

    at_root = [Route("GET", routes.ROOT_DESCRIPTOR)]
    dispatcher.declare(replace(dispatcher.operations["describe"], name="describe-default", routes=at_root))
    dispatcher.declare(routes.webfinger(publisher))
    routes.add_call_routes(app)

    app.adapt = partial(state.lift_identifiers, runtime.catalog)
    if isinstance(app.websocket, WebSocketEndpoint):
        app.websocket.json_rpc = JsonRpcSession
    if dispatcher.submit is not None:
        dispatcher.submit = state.naming_tasks(dispatcher.submit)
    runtime.tasks.preparers.append(_keep_identifiers)


async def _keep_identifiers(call: Call, task: Task) -> None:
    """A task's attempts see what its call was told, and it can be listed by its session."""
    for name in ("x-delegation-chain", "sessionid"):
        if name in call.meta:
            task.meta[name] = call.meta[name][:_LONGEST_KEPT]
    if session := task.meta.get("x-session-id") or task.meta.get("sessionid"):
        task.labels.setdefault("session.id", session)
