"""Log lines for people or for machines, tied to the call that they were written in."""

from __future__ import annotations

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from time import monotonic
from typing import Any

from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.problems import quoted

call_log = logging.getLogger("agentserve.calls")

# Users' loggers know nothing of a context, so this one fact has to be ambient.
_current_call: ContextVar[Call | None] = ContextVar("agentserve_call", default=None)
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def configure_logging(log_format: str, level: str) -> None:
    """Text gives way to logging that the user's module has set up. JSON was asked for, so it replaces it."""
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S")
    handler.setFormatter(JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(handlers=[handler], level=level.upper(), force=log_format == "json")
    logging.captureWarnings(log_format == "json")


def tell_operator(log_format: str, text: str) -> None:
    """Whatever the log level is."""
    if log_format == "json":
        text = JsonFormatter().format(
            logging.makeLogRecord({"name": "agentserve", "levelname": "INFO", "msg": text})
        )
    print(text, file=sys.stderr, flush=True)


def with_call_in_logs(dispatch: Handler) -> Handler:
    async def marked(call: Call, emit: Emit) -> Event:
        token = _current_call.set(call)
        try:
            return await dispatch(call, emit)
        finally:
            _current_call.reset(token)

    return marked


def log_call(call: Call, event: Event) -> None:
    """One line for a call, with no parameters or results."""
    if call.op != "call":
        return
    name = str(call.target) if call.target else quoted(f"{call.agent or ''}/{call.skill or ''}")
    problem = event.problem
    code = problem.code if problem else "ok" if event.kind == "result" else event.kind
    outcome = f"{problem.status} {quoted(code)[1:-1]}" if problem else code
    transport = "task" if call.task_id else call.transport
    milliseconds = round((monotonic() - call.started) * 1e3, 1)
    facts = {**_ids(call), "skill": name, "transport": transport, "code": code, "duration_ms": milliseconds}
    call_log.info("%-9s %s  %s  %s ms", transport, name, outcome, milliseconds, extra=facts)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        call = _current_call.get()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **(_ids(call) if call else {}),
        }
        extras = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        kept = {name: value for name, value in (line | extras | line).items() if value is not None}
        return json.dumps(kept, default=str, skipkeys=True)


def _ids(call: Call) -> dict[str, Any]:
    return {"request_id": call.request_id, "trace_id": meta.trace_id(call.meta), "task_id": call.task_id}
