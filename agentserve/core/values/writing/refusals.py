"""Why a value cannot be sent: where it is, what it is, and what to send in its place."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import RootModel, ValidationError
from pydantic_core import ErrorDetails

from agentserve.core.values.jsontext import json_pointer
from agentserve.core.values.writing import rows

NOT_FINITE = (
    "JSON cannot hold NaN or infinity. Send None in its place; in pandas, "
    "frame.astype(object).where(frame.notna(), None) does that."
)
CYCLE = "It holds itself, or is nested too deeply. Send a copy without the reference that leads back."
FILE = (
    "A file object is not its content. Send buffer.getvalue(), or file.read() after file.seek(0), "
    "alone or as agentserve.File(data=..., media_type=...)."
)

_LOST = object()  # a part that cannot be reached again, such as an item of an iterator
_UNKNOWN = "It has no JSON form. Send a dict, a dataclass or a Pydantic model of what the caller needs."
_MISMATCH = "Send what is declared, or change the declaration."
# By the package and name of a class or of one of its bases.
_REMEDIES = {
    "pandas.DataFrame": 'A table has several JSON forms. Choose one, such as frame.to_dict("records").',
    "pandas.Series": "A series has several JSON forms. Choose series.tolist() or series.to_dict().",
    "pandas.Period": "It has no JSON form. Send str(period) or period.start_time.",
    "pandas.Interval": "It has no JSON form. Send str(interval), or its left and right.",
    "PIL.Image": (
        "An image has several encodings. Save it to an io.BytesIO, and send "
        'agentserve.Image(data=buffer.getvalue(), media_type="image/png").'
    ),
    "_io._IOBase": FILE,
    "tempfile._TemporaryFileWrapper": FILE,
    "builtins.coroutine": "It was never awaited. Put `await` before the call that made it.",
    "_asyncio.Future": "It was never awaited. Put `await` before it.",
    "builtins.async_generator": "It was never read. Collect it, as in [item async for item in items].",
    "openai.AsyncStream": "It was never read. Yield its chunks, with `async for`.",
    "anthropic.AsyncStream": "It was never read. Yield its events, with `async for`.",
    "builtins.type": "It is a class. Send an instance of it.",
}


class Unsendable(ValueError):
    """A part of a value cannot be sent. `reason` gives the cause and the remedy, and never the content."""

    def __init__(self, value: Any, reason: str | None = None, path: Sequence[str | int] = ()) -> None:
        super().__init__()
        self.kind = _name_of(type(value))
        self.reason = reason or _remedy_for(value) or _UNKNOWN
        self.path = list(path)

    def under(self, *steps: str | int) -> Unsendable:
        """The same refusal, as seen from a value that holds this one."""
        self.path[:0] = steps
        return self

    def __str__(self) -> str:
        pointer = json_pointer(self.path[:32]) + "/..." * (len(self.path) > 32)
        place = repr(pointer)[1:-1] or "the top level"  # keys may be a caller's text, with line breaks
        return f"at {place} is a value of type {self.kind}. {self.reason}"


def unloaded(row: Any, error: Exception | str) -> Unsendable:
    """For an attribute of a row that SQLAlchemy failed to load, which the caller puts in the path."""
    cause = error.partition(":")[0].rpartition(".")[2] if isinstance(error, str) else type(error).__name__
    return Unsendable(row, rows.remedy(row, cause))


def missing(holder: Any) -> Unsendable:
    """For a required field that `holder` lacks, which the caller puts in the path."""
    return Unsendable(holder, "It lacks this required field. Set the field, or give it a default.")


def mismatch(error: ValidationError, value: Any, ignored: Collection[str] = ()) -> Unsendable | None:
    """The deepest fault, since in a union that is from the choice that came nearest. None if all are ignored."""
    faults = [fault for fault in error.errors(include_url=False) if fault["type"] not in ignored][:20]
    faults.sort(key=lambda fault: fault["type"] != "value_error")  # ours, and users', say the most
    return max((_refusal(fault, value) for fault in faults), key=lambda each: len(each.path), default=None)


def _refusal(fault: ErrorDetails, whole: Any) -> Unsendable:
    kind, location, context = fault["type"], fault["loc"], fault.get("ctx", {})
    absent = location[-1:] if kind in ("missing", "get_attribute_error") else ()
    path, given = _follow(location[: len(location) - len(absent)], whole)
    # Pydantic knows only what the value was converted to.
    given = fault["input"] if given is _LOST or "[key]" in location else given
    if isinstance(own := context.get("error"), Unsendable):
        return own.under(*path)
    if kind == "get_attribute_error" and rows.is_row(given):
        return unloaded(given, context["error"]).under(*path, *absent)
    if kind == "recursion_loop":
        return Unsendable(given, CYCLE, path)
    if kind == "missing":
        return missing(given).under(*path, *absent)
    remedy = _remedy_for(given) or _MISMATCH
    if kind == "model_type" and hasattr(given, "__dict__") and remedy is _MISMATCH:
        remedy = f"Send {context['class_name']}.model_validate(value, from_attributes=True)."
    return Unsendable(given, f"{fault['msg'].rstrip('.')}. {remedy}", [*path, *absent])


def _follow(location: Sequence[str | int], value: Any) -> tuple[list[str | int], Any]:
    """The path and the value there. Going through the value itself drops the names of a union's choices."""
    path: list[str | int] = []
    for step in location:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(step, int):
            value = value[step] if isinstance(value, list | tuple) and step < len(value) else _LOST
        elif isinstance(value, RootModel) and step == "root":
            value = value.root
            continue
        elif step in getattr(value, "__dict__", ()) or step in getattr(value, "__slots__", ()):
            value = getattr(value, step, _LOST)
        elif value is not _LOST or not step.isidentifier():  # the name of a choice
            continue
        path.append(step)
    return path, value


def _remedy_for(value: Any) -> str | None:
    names = (f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__)
    return next((_REMEDIES[name] for name in names if name in _REMEDIES), None)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
