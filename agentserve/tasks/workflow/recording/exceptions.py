"""Steps' exceptions as JSON, so that a rerun can raise one of the same class, message and plain attributes."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import NoneType
from typing import Any, NamedTuple

from pydantic_core import PydanticCustomError, ValidationError

from agentserve.tasks.workflow.recording import classes, snapshots
from agentserve.tasks.workflow.recording.libraries import responses


class _Limits(NamedTuple):
    size: int  # of one attribute, roughly in characters
    items: int  # in a group, or in a container that is not all data
    depth: int  # of causes, groups and such containers


# Tried in turn until the record fits.
_LIMITS = (_Limits(65_536, 1000, 8), _Limits(2000, 50, 3), _Limits(200, 5, 0))
_LARGEST_RECORD = 2**20
_LONGEST_MESSAGE = 65_536
_MOST_ATTRIBUTES = 200
_SCALARS = (NoneType, bool, int, float, str)
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}
_SENSITIVE = re.compile(r"\..*(password|secret|token|api_?key|authorization|cookie)|request\.body", re.I)
_MESSAGE = "__recorded_message__"
# Reached through the base class, since a subclass may replace or freeze them.
_ARGS, _CAUSE = vars(BaseException)["args"], vars(BaseException)["__cause__"]


def freeze(error: BaseException) -> bytes:
    """One line of ASCII, of a megabyte at most. Never raises: what cannot be recorded is replaced or cut."""
    for limits in _LIMITS:
        record = _attempt(_Writer(limits).error, error, limits.depth)
        if record and len(text := json.dumps(record, separators=(",", ":"))) <= _LARGEST_RECORD:
            return text.encode()
    message = _attempt(_message, error)
    return json.dumps({"class": _path(error), "message": message, "args": ["value", ["tuple", []]]}).encode()


def thaw(text: bytes) -> BaseException:
    """Runs no `__init__`. Raises LookupError, TypeError or ValueError if the class is gone."""
    try:
        return _Reader().error(json.loads(text))
    except (LookupError, TypeError, ValueError):
        raise
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def summary(text: bytes) -> tuple[str, str]:
    """The name of a recorded exception's class, and its message."""
    record = json.loads(text)
    return record["class"][1], record["message"]


class StandIn:
    """Takes the place of an attribute that could not be recorded, and has its public scalar attributes."""

    def __init__(self, record: dict[str, Any], scalars: dict[str, Any]) -> None:
        vars(self).update(scalars, _record=record)

    def __getattr__(self, name: str) -> Any:
        if name == "_record":  # while it is being copied
            raise AttributeError(name)
        raise AttributeError(
            f"This {self._record['type']} belongs to an exception that was replayed from a step's record, which "
            f"keeps only its public numbers, booleans and text, so it has no {name!r}. "
            "Catch the exception inside the step, and return or raise what you need."
        )

    def __bool__(self) -> bool:
        return self._record.get("true") is not False

    def __repr__(self) -> str:
        return str(self._record.get("repr") or f"<recorded {self._record['type']}>")

    def __str__(self) -> str:
        return str(self._record.get("str") or repr(self))


class _Writer(snapshots.SnapshotWriter):
    def __init__(self, limits: _Limits) -> None:
        super().__init__()
        self._limits = limits
        # Counted as the work goes on, since a value whose parts are shared can be endless to write out.
        self._spent = self._allowed = 0

    def freeze(self, value: Any) -> Any:
        self._spent += 4 + (len(value) if type(value) in (str, bytes) else 0)
        if self._spent > self._allowed:
            raise OverflowError
        return super().freeze(value)

    def error(self, error: BaseException, depth: int) -> dict[str, Any]:
        message = _attempt(_message, error)
        self._spent += 50 + len(message or "")
        record: dict[str, Any] = {"class": _path(error), "message": message}
        if bases := _importable_bases(type(error)):
            record["bases"] = bases
        args, attributes = _ARGS.__get__(error), _attributes(error)
        if isinstance(error, BaseExceptionGroup):
            members = [self.error(each, depth - 1) for each in _members(error, self._limits.items, depth)]
            record["group"] = [self._cut(error.message), members]
            if len(args) == 2 and args[0] == error.message:
                args = None  # the members again
        elif isinstance(error, ValidationError):
            hidden = "input_value=" not in (message or "")
            faults = error.errors(include_url=False, include_input=not hidden)[: self._limits.items]
            record["validation"] = [error.title, hidden, [self._named_parts(f, message, 2) for f in faults]]
        if args is not None:
            record["args"] = ["tuple", [self._part(each, message, depth) for each in args[:_MOST_ATTRIBUTES]]]
        record["attributes"] = self._named_parts(attributes, message, depth)
        if depth > 0 and (cause := _CAUSE.__get__(error)) is not None:
            record["cause"] = self.error(cause, depth - 1)
        return record

    def _named_parts(self, parts: Any, message: str | None, depth: int) -> dict[str, Any]:
        named = islice(parts.items(), _MOST_ATTRIBUTES)
        return {name: self._part(part, message, depth) for name, part in named if type(name) is str}

    def _part(self, value: Any, message: str | None, depth: int) -> list[Any]:
        if self._spent > _LARGEST_RECORD:
            raise OverflowError
        kind = type(value)
        if kind is StandIn:
            return ["stand-in", value._record]
        if issubclass(kind, BaseException) and depth > 0:
            return ["error", self.error(value, depth - 1)]
        if response := _attempt(responses.dump_response, value):
            request = self._part(_attempt(getattr, value, "request"), message, 0)
            return ["response", ["list", [request, *(self._part(part, message, 0) for part in response)]]]
        frozen: list[Any] | None = _attempt(self._whole, value)
        if frozen:
            return frozen
        if kind in _CONTAINERS.values() and depth > 0 and len(value) <= self._limits.items:
            items = value.items() if kind is dict else value
            return [kind.__name__, [self._part(item, message, depth - (kind is not dict)) for item in items]]
        return ["stand-in", self._describe(value, message or "")]

    def _whole(self, value: Any) -> list[Any]:
        self._allowed = self._spent + self._limits.size + 100
        return ["value", self.freeze(self._cut(value))]

    def _cut(self, value: Any) -> Any:
        return value[: self._limits.size] if type(value) in (str, bytes) else value

    def _describe(self, value: Any, message: str) -> dict[str, Any]:
        kind = type(value)
        scalars = {
            name: _attempt(self._whole, item)
            for name, item in islice(_scalars(value), _MOST_ATTRIBUTES)
            if not (type(item) is str and _SENSITIVE.search(f"{kind.__name__}.{name}"))
        }
        record = {"type": kind.__qualname__, "true": _attempt(bool, value), "scalars": scalars}
        if kind not in _CONTAINERS.values():  # which is here only because it is too large
            for show in (str, repr):
                # Kept only where the message shows it anyway, since it may hold a secret.
                if (shown := _attempt(show, value)) and shown in message:
                    record[show.__name__] = shown
        return record


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, or None if it raises."""
    try:
        return function(*args)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return None


def _message(error: BaseException) -> str:
    return str(error)[:_LONGEST_MESSAGE]


def _path(error: BaseException) -> list[Any]:
    kind = type(error)
    return classes.path_of(kind.__bases__[0] if _MESSAGE in vars(kind) else kind)


def _importable_bases(kind: type) -> list[Any]:
    """Those of a class that has no path of its own, as one that a library makes at run time; or else none."""
    if classes.is_importable(kind) or _MESSAGE in vars(kind):
        return []
    return [classes.path_of(base) for base in kind.__mro__ if classes.is_importable(base)]


def _slots(kind: type) -> dict[str, Any]:
    slots = classes.slots_of(kind, BaseExceptionGroup)
    if issubclass(kind, AttributeError):
        slots.pop("obj", None)  # any object at all, which the skill never chose to put there
    if issubclass(kind, OSError):
        slots["characters_written"] = vars(OSError)["characters_written"]
    return slots


def _attributes(error: BaseException) -> dict[str, Any]:
    return classes.attributes_of(error, _slots(type(error)), [_MESSAGE])


def _members(group: BaseExceptionGroup[Any], most: int, depth: int) -> list[BaseException]:
    """Beyond the limits, one member of each class is still kept, so that the same `except*` clauses run."""
    members = list(group.exceptions[:most]) if depth > 0 else []
    unvisited, seen, kinds = list(group.exceptions[len(members) :]), set(), set(map(type, members))
    for member in unvisited:
        if isinstance(member, BaseExceptionGroup):
            if id(member) not in seen:
                seen.add(id(member))
                unvisited.extend(member.exceptions)
        elif type(member) not in kinds:
            kinds.add(type(member))
            members.append(member)
    return members


def _scalars(value: Any) -> Iterator[tuple[str, Any]]:
    stored = _attempt(vars, value) or {}
    # A property of a stream, or of a response from `requests` that is still unread, might wait to read it.
    unread = issubclass(type(value), io.IOBase) or stored.get("_content_consumed") is False
    for name in islice(_attempt(dir, value) or (), 10 * _MOST_ATTRIBUTES):
        if name.startswith("_") or (unread and name not in stored):
            continue
        found = _attempt(lambda name: [getattr(value, name)], name)
        if found and type(found[0]) in _SCALARS:
            yield name, found[0]


class _Reader(snapshots.SnapshotReader):
    def error(self, record: dict[str, Any]) -> BaseException:
        kind, message = self._class_of(record), record["message"]
        if not issubclass(kind, BaseException):
            raise TypeError(f"{kind.__name__} is no longer an exception")
        args = self._part(record["args"]) if "args" in record else None
        create = self._creator(kind, record, args or ())
        attributes = self._named_parts(record.get("attributes", {}))
        cause = _attempt(self.error, record["cause"]) if "cause" in record else None

        def build(kind: type) -> BaseException:
            error: BaseException = create(kind)
            slots = _slots(kind)
            if args is not None:
                _ARGS.__set__(error, args)
            for name, item in attributes.items():
                with suppress(AttributeError, TypeError):  # a slot may be read-only
                    # An empty slot of OSError reads as None, but one that holds None shows in the message.
                    if item is not None or name not in slots or not _holds_none(error, slots[name]):
                        classes.set_attributes(error, slots, {name: item})
            if cause is not None:
                _CAUSE.__set__(error, cause)
            return error

        # Only a class that is written in C can refuse to be built, and then its nearest base has to do.
        bases = (each for each in kind.__mro__ if issubclass(each, BaseException))
        error: BaseException = next(built for each in bases if (built := _attempt(build, each)) is not None)
        if message is not None and _attempt(_message, error) != message:
            exact: Any = type(error)
            worded = _attempt(lambda: build(_with_recorded_message(exact)))
            if worded is not None:
                error = worded
                vars(error)[_MESSAGE] = message
        return error

    def _class_of(self, record: dict[str, Any]) -> Any:
        try:
            # A class may have taken the name of one of its bases, as pydantic-ai's HTTP errors do.
            if record["class"] not in record.get("bases", ()):
                return self.find_class(record["class"])
        except LookupError:
            if "bases" not in record:
                raise
        return _namesake(*record["class"][:2], tuple(map(self.find_class, record["bases"])))

    def _creator(self, kind: type, record: dict[str, Any], args: tuple[Any, ...]) -> Callable[[Any], Any]:
        if "group" in record and issubclass(kind, BaseExceptionGroup):
            title, members = record["group"][0], [self.error(each) for each in record["group"][1]]
            return lambda kind: BaseExceptionGroup.__new__(kind, title, members)
        if "validation" in record and issubclass(kind, ValidationError):
            title, hidden, frozen = record["validation"]
            faults = [self._named_parts(fault) for fault in frozen]
            return lambda kind: _validation_error(kind, title, faults, hidden, record["message"])

        def create(kind: Any) -> Any:
            try:
                return classes.new(kind)
            except TypeError:
                return classes.new(kind, *args)

        return create

    def _named_parts(self, parts: dict[str, Any]) -> dict[str, Any]:
        return {name: self._part(part) for name, part in parts.items() if part}

    def _part(self, part: list[Any]) -> Any:
        tag, content = part
        if tag == "stand-in":
            return StandIn(content, self._named_parts(content["scalars"]))
        try:
            if tag in _CONTAINERS:
                return _CONTAINERS[tag](map(self._part, content))
            if tag == "response":
                return responses.load_response(*self._part(content))
            return self.error(content) if tag == "error" else self.thaw(content)
        except Exception:  # its class is gone, which need not matter to whoever catches the exception
            return StandIn({"type": "object", "scalars": {}}, {})


def _holds_none(error: BaseException, slot: Any) -> bool:
    try:
        return slot.__get__(error) is None
    except AttributeError:
        return False


@lru_cache(maxsize=256)
def _with_recorded_message(kind: Any) -> Any:
    """A subclass of the same name, for an exception whose `__str__` needs more than was recorded."""
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: vars(self).get(_MESSAGE) if _MESSAGE in vars(self) else kind.__str__(self),
        _MESSAGE: None,
    }
    return type(kind)(kind.__name__, (kind,), members)


@lru_cache(maxsize=256)
def _namesake(module: str, name: str, bases: tuple[type, ...]) -> type:
    """For a class that this process has not made. Handlers for its bases still catch it."""
    return type(name.rpartition(".")[2], bases, {"__module__": module, "__qualname__": name})


def _validation_error(kind: Any, title: str, faults: list[dict[str, Any]], hidden: bool, message: str) -> Any:
    """Pydantic words its own types of fault anew, and differently for input that was JSON."""
    for mode in ("json", "python"):
        lines = []
        for fault in faults:
            line = {"input": None, **fault}
            known = _attempt(kind.from_exception_data, title, [line], mode)
            if known is None or known.errors()[0]["msg"] != fault["msg"]:
                context = fault.get("ctx")
                line["type"] = PydanticCustomError(
                    fault["type"], fault["msg"], context if isinstance(context, dict) else None
                )
            lines.append(line)
        error = kind.from_exception_data(title, lines, mode, hidden)
        if _message(error) == message:
            break
    return error
