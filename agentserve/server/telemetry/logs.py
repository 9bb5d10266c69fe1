"""Log lines for people or for machines, tied to the call that they were written in."""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from time import monotonic
from typing import Any, TextIO

from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.problems import quoted
from agentserve.core.values import jsontext
from agentserve.server.settings.environment import read_environment
from agentserve.server.telemetry import stderr

call_log = logging.getLogger("agentserve.calls")

# Users' loggers know nothing of a context, so this one fact has to be ambient.
_current_call: ContextVar[Call | None] = ContextVar("agentserve_call", default=None)
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_LONGEST_LINE = 65_536
_LONGEST_ARRAY = 1000


def configure_logging(log_format: str, level: str) -> None:
    """Text gives way to logging that the user's module has set up. JSON was asked for, so it replaces it."""
    handler = logging.StreamHandler(real_stderr())
    text = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s", "%H:%M:%S")
    handler.setFormatter(JsonFormatter() if log_format == "json" else text)
    if writer := stderr.writer():
        writer.notice = lambda text: handler.format(_record("agentserve", "WARNING", text))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=log_format == "json")
    # Despite its name, that logger also notes each WebSocket that opens, which reads as a fault.
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING if level == "info" else logging.NOTSET)
    logging.captureWarnings(log_format == "json")
    if log_format == "json":
        # gRPC's C library writes to the descriptor itself, for each failed handshake.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        sys.stderr = WrappedLines(real_stderr(), lambda text: _json_line("stderr", "WARNING", text))
        sys.excepthook = lambda kind, error, frames: _log_uncaught(error)
        threading.excepthook = lambda failure: _log_uncaught(failure.exc_value)


def begin_json_logs(flags: Mapping[str, Any]) -> bool:
    """If they are asked for. It comes before the target's import, which may warn, log or fail."""
    found = read_environment(["log_format"]).get("log_format")
    if flags.get("log_format", found and found.value) != "json":
        return False
    configure_logging("json", "warning")
    return True


def tell_operator(log_format: str, text: str) -> None:
    """Whatever the log level is."""
    stream = real_stderr()
    stream.write((_json_line("agentserve", "INFO", text) if log_format == "json" else text) + "\n")
    stream.flush()


def _json_line(logger: str, level: str, text: str) -> str:
    return JsonFormatter().format(_record(logger, level, text))


def _record(logger: str, level: str, text: str) -> logging.LogRecord:
    return logging.makeLogRecord({"name": logger, "levelname": level, "msg": text})


def _log_uncaught(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        logging.getLogger("agentserve").error("Nothing caught this exception.", exc_info=error)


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
        try:
            return _dumps(kept)
        except ValueError:
            return _dumps({name: _writable(value) for name, value in kept.items()})


def _dumps(value: object) -> str:
    line = json.dumps(value, default=_plain, skipkeys=True, allow_nan=False)
    # Strict readers drop a line that has the escape of a lone surrogate.
    mended = "\\ud" in line and jsontext.without_lone_surrogates(line.encode())
    return mended.decode() if mended else line


def _plain(value: Any) -> object:
    """NumPy's numbers stay numbers. The text of a large array is short."""
    numbers = type(value).__module__ == "numpy" and getattr(value, "size", _LONGEST_ARRAY) < _LONGEST_ARRAY
    return value.tolist() if numbers and value.dtype.char in "?bBhHiIlLqQefd" else str(value)


def _writable(value: object) -> object:
    """JSON has no NaN, and nothing that contains itself."""
    try:
        _dumps(value)
    except ValueError:
        return repr(value)
    return value


def _ids(call: Call) -> dict[str, Any]:
    return {"request_id": call.request_id, "trace_id": meta.trace_id(call.meta), "task_id": call.task_id}


class WrappedLines:
    """Stands in for `sys.stderr`, so that any code writes whole lines to `stream`, as `wrap` makes them."""

    def __init__(self, stream: TextIO, wrap: Callable[[str], str]) -> None:
        self.stream = stream
        self._wrap = wrap
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        held = getattr(self._unfinished, "text", "") + text
        whole, _, self._unfinished.text = (
            held.rpartition("\n") if len(held) < _LONGEST_LINE else (held, "", "")
        )
        if whole.strip():
            self.stream.write(self._wrap(whole) + "\n")
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self.write("\n")
        self.stream.flush()

    def isatty(self) -> bool:
        return False  # no colours, and no progress bars that redraw

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def real_stderr() -> TextIO:
    return sys.stderr.stream if isinstance(sys.stderr, WrappedLines) else sys.stderr
