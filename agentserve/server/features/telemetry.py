"""Metrics and logs, and whether there are traces."""

from __future__ import annotations

import logging
import os
import sys
from pathlib import Path

from agentserve.core.dispatch.identity import Identity
from agentserve.server.runtime import Runtime
from agentserve.server.telemetry import logs
from agentserve.server.telemetry.metrics import CONTENT_TYPE, Metrics
from agentserve.transports.http.replies import respond
from agentserve.transports.http.requests import HttpRequest

_ASKS_FOR_TRACES = (
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_TRACES_EXPORTER",
)


def install(runtime: Runtime) -> None:
    settings, dispatcher = runtime.settings, runtime.dispatcher
    if settings.log_format == "json":
        dispatcher.around.append(logs.with_call_in_logs)
    if settings.log_calls:
        logs.call_log.setLevel(logging.INFO)
        dispatcher.observers.append(logs.log_call)
    if not settings.no_metrics:
        _install_metrics(runtime)


def asks_for_traces() -> bool:
    return any(map(os.environ.get, _ASKS_FOR_TRACES)) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"


def may_trace(runtime: Runtime) -> bool:
    """Off, tracing adds nothing to a call and imports nothing."""
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return not disabled and (asks_for_traces() or "opentelemetry.trace" in sys.modules)


def _install_metrics(runtime: Runtime) -> None:
    shared = runtime.shared
    folder, worker = (Path(shared.folder), shared.index) if shared else (None, 0)
    metrics = Metrics(runtime.dispatcher, runtime.gauges, folder, worker)
    runtime.dispatcher.observers.append(metrics.observe)
    runtime.dispatcher.resources.usage_observers.append(metrics.usage.observe)
    runtime.services["metrics"] = metrics
    guarded = [agent for agent in runtime.catalog.every_version if agent.private or agent.definition.tenant]

    # Not an operation of the dispatcher, which would refuse it just when the server is worth watching.
    async def scrape(request: HttpRequest) -> None:
        caller = Identity(request.call(None, None))
        hidden = {agent.key for agent in guarded if not await caller.passes(agent.gate)}
        headers = {"content-type": CONTENT_TYPE, "cache-control": "no-store"}
        await respond(request, 200, headers, await metrics.exposition(hidden))

    runtime.http.route("/metrics", scrape)
