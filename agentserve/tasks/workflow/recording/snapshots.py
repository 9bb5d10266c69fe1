"""Steps' values as JSON that keeps their types.

Unlike pickle, reading one calls nothing that the record chooses. It builds only models, dataclasses, attrs
classes, rows, enumerations, Pydantic's value types, and the types in `forms.FORMS` with their subclasses.

Anything but a JSON scalar is a list that starts with a tag. Records outlive deploys, so a tag keeps its meaning.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, time, timezone
from enum import Enum
from functools import cached_property, lru_cache
from types import NoneType
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticUndefined

from agentserve.core.problems import quoted
from agentserve.tasks.workflow.recording import classes
from agentserve.tasks.workflow.recording.classes import (
    attributes_of,
    imported,
    loaded,
    native_bases,
    new,
    path_of,
    set_attributes,
)
from agentserve.tasks.workflow.recording.forms import (
    ARRAY,
    FORMS,
    SECRET,
    Form,
    Layout,
    dataclass_fields,
    layout_of,
)
from agentserve.tasks.workflow.recording.libraries import rows

_PLAIN = frozenset({NoneType, bool, float})
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_PLAIN_SEQUENCES = frozenset({list, tuple, set, frozenset})
_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": lambda pairs: Counter(dict(pairs))}
# JSON would join these two code points into one.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_CACHED_HASH = "_attrs_cached_hash"  # which is another in each process
_LONGEST_INT = 2000  # bits; Python may refuse to write or read more as decimal digits
_REMEDY = "Return plain data, a dataclass or a Pydantic model instead."
_REMEDIES = {
    "numpy": "Return a plain array, as from numpy.asarray(), with one of NumPy's own dtypes instead.",
    "pandas": "Return a plain DataFrame or Series instead, with pandas's own dtypes.",
    "sqlalchemy": "Return rows instead, as from all(), one() or scalars().all().",
    "PIL": "Return image.copy() instead, with only plain data in its info, or the file's bytes.",
    **dict.fromkeys(
        ("openai", "anthropic"), "Return its content instead, as from parse(), read() or list()."
    ),
    **dict.fromkeys(("dateutil", "pytz"), "Use zoneinfo.ZoneInfo(name) or datetime.timezone instead."),
}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def ignore(sentence: str) -> None:
    """Drop a warning."""


def freeze(value: Any, warn: Callable[[str], None] = ignore) -> bytes:
    """One line of ASCII. Raises TypeError, with the place and the remedy, if it would not come back whole.

    A few losses are tolerated, since tasks already depend on such values. `warn` is told of each kind once.
    """
    writer = SnapshotWriter()
    try:
        text = _encode(writer.freeze(value)).encode()
    except RecursionError:
        raise TypeError(str(_too_deep(value))) from None
    except _Refusal as refusal:
        raise TypeError(str(refusal)) from None
    for sentence in dict.fromkeys(writer.warnings):
        warn(sentence)
    return text


def thaw(text: bytes) -> Any:
    """Raises LookupError, TypeError or ValueError if a type is gone or no longer fits."""
    try:
        return SnapshotReader().thaw(json.loads(text))
    except (LookupError, TypeError, ValueError):
        raise
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


# Writing


class _Refusal(Exception):
    """Gathers its place in the value as it unwinds, so that a value that is accepted pays nothing for that."""

    def __init__(self, value: Any, reason: str = "cannot be rebuilt from a record", remedy: str = "") -> None:
        self.kind, self.reason = type(value), reason
        self.remedy = remedy or _REMEDIES.get(str(self.kind.__module__).partition(".")[0], _REMEDY)
        self.place = ""

    def __str__(self) -> str:
        place = self.place if len(self.place) <= 200 else self.place[:200] + "..."
        subject = f"The value at result{place}" if place else "The value"
        return f"{subject}, of type {self.kind.__qualname__}, {self.reason}. {self.remedy}"


def _too_deep(value: Any) -> _Refusal:
    return _Refusal(
        value, "contains itself or is nested too deeply", "Return flatter data, with ids as links."
    )


class SnapshotWriter:
    """Turns one value into data for JSON, and collects the warnings about it."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._paths: dict[type, list[Any]] = {}
        self._open: set[int] = set()
        self._optional = False

    def freeze(self, value: Any) -> Any:
        """Raises an exception of no particular class for a value that it refuses."""
        kind: Any = type(value)
        try:
            if kind is str:
                if value.isascii() or not _SURROGATE_PAIR.search(value):
                    return value
                return ["text", self.freeze(value.encode(errors="surrogatepass"))]
            if (kind is int and value.bit_length() < _LONGEST_INT) or kind in _PLAIN:
                return value
            if kind is dict or kind in _PLAIN_SEQUENCES:
                items: list[Any] = []
                try:
                    if kind is dict:
                        for key, item in value.items():
                            items.append([self.freeze(key), self.freeze(item)])
                        return ["dict", items, "dict"]
                    for item in value:
                        items.append(self.freeze(item))
                    return [kind.__name__, items]
                except _Refusal as refusal:
                    refusal.place = f"[{_shown(key) if kind is dict else len(items)}]{refusal.place}"
                    raise
            if kind is bytes:
                return ["bytes", base64.b64encode(value).decode()]
            if (identity := id(value)) in self._open:
                raise _too_deep(value)
            self._open.add(identity)
            try:
                layout = layout_of(kind)
                if issubclass(kind, Enum):
                    return self._member(value)
                if layout.fields is not None:
                    return self._fields(value, layout, layout.fields)
                return self._formed(value, layout, FORMS[layout.tag]) if layout.tag else self._adapted(value)
            finally:
                self._open.remove(identity)
        except (_Refusal, RecursionError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise _Refusal(value, f"raised {type(error).__name__} when it was read") from None

    def _path(self, kind: type) -> list[Any]:
        if (path := self._paths.get(kind)) is None:
            path = path_of(kind)
            named = loaded(*path[:2])
            if path in self._paths.values() or (
                len(path) == 2 and isinstance(named, type) and named is not kind
            ):
                self.warnings.append(
                    f"Several classes are called {kind.__qualname__}, so a value may come back as another of them. "
                    "Give each its own name."
                )
            self._paths[kind] = path
        return path

    def _named(self, members: dict[str, Any]) -> dict[str, Any]:
        frozen = {}
        try:
            for name, item in members.items():
                frozen[str.__str__(name)] = self.freeze(item)
        except _Refusal as refusal:
            refusal.place = f".{name}{refusal.place}"
            raise
        return frozen

    def _member(self, value: Any) -> Any:
        kind: Any = type(value)
        if type(value._value_) not in (int, str) and kind.__members__.get(value._name_) is value:
            return ["member", value._name_, self._path(kind)]
        return ["value", self.freeze(value._value_), self._path(kind)]

    def _fields(self, value: Any, layout: Layout, declared: dict[str, Any]) -> Any:
        """By name, so that a later deploy may add a field that has a default."""
        kind: Any = type(value)
        details = {}
        if layout.table:
            row = self._row(value, tolerant=layout.base is BaseModel or dataclasses.is_dataclass(kind))
            state, details["row"] = row.values, self.freeze((row.identity, row.changed))
        else:
            state = attributes_of(value, layout.slots)
        if _CACHED_HASH in state:
            state[_CACHED_HASH] = None
        given, fields = [], state
        if layout.base is BaseModel:
            given = sorted(value.__pydantic_fields_set__)
            if (extra := value.__pydantic_extra__) or (extra is None) == _allows_extra(kind):
                details["extra"] = self.freeze(extra)
            if (generic := classes.type_arguments(kind)) is not None:
                details["generic"] = generic
            if kind.__private_attributes__:
                self._warn_of_private(value)
        elif layout.base is tuple:
            fields = dict(zip(declared, tuple.__iter__(value), strict=True))
        elif not layout.table:
            fields = {name: getattr(value, name) for name in declared if _is_set(value, name)}
            if (native := native_bases(kind)[0]) is not object:
                self.warnings.append(
                    f"An instance of {kind.__qualname__} comes back without what its base {native.__name__} holds. "
                    "Return a dataclass that has no such base."
                )
        if fields.keys() != declared.keys():
            fields = {name: item for name, item in fields.items() if name in declared}
            details["unset"] = [name for name in declared if name not in fields]
        frozen = ["fields", self._named(fields), self._path(kind), given]
        if state is not fields and (others := {name: state[name] for name in state if name not in declared}):
            details["attributes"] = self._others(kind, others)
        return [*frozen, details] if details else frozen

    def _others(self, kind: type, attributes: dict[str, Any]) -> dict[str, Any]:
        """Attributes that are not fields, such as a lock, are left out if they must be."""
        if self._optional:  # only the outermost is dropped, or a web of links would be tried along every path
            return self._named(attributes)
        frozen, self._optional = {}, True
        try:
            for name, item in attributes.items():
                warned = len(self.warnings)
                try:
                    frozen.update(self._named({name: item}))
                except (_Refusal, RecursionError):
                    del self.warnings[warned:]
                    if not isinstance(getattr(kind, name, None), cached_property):
                        self.warnings.append(
                            f"An instance of {kind.__qualname__} comes back without its attribute {name!r}, of type "
                            f"{type(item).__qualname__}. Make that a property, or keep only data in it."
                        )
        finally:
            self._optional = False
        return frozen

    def _warn_of_private(self, model: Any) -> None:
        """Of those that nothing sets again, such as the client in a page of an SDK's results."""
        kind, held = type(model), getattr(model, "__pydantic_private__", None) or {}
        if model.model_post_init.__name__ != "init_private_attributes":
            return
        for name, private in kind.__private_attributes__.items():
            if name in held and private.default is PydanticUndefined and private.default_factory is None:
                remedy = "list(page) or page.data" if hasattr(kind, "has_next_page") else "it in a field"
                self.warnings.append(
                    f"An instance of {kind.__qualname__} comes back without private attributes such as {name!r}. "
                    f"Return {remedy}."
                )
                return

    def _row(self, value: Any, tolerant: bool) -> rows.Row:
        """Only the kinds of row that tasks already depend on may lose their relationships."""
        try:
            row = rows.read_row(value)
        except Exception as error:
            raise _Refusal(
                value,
                f"is a row whose fields have expired and cannot be loaded ({type(error).__name__})",
                "Call session.refresh(row) after the commit, or open the session with expire_on_commit=False.",
            ) from None
        if row.relationships and not tolerant:
            raise _Refusal(
                value,
                f"is a row whose loaded relationship {row.relationships[0]!r} would not come back",
                f"Return the related rows beside it, after session.expire(row, {row.relationships}).",
            )
        self.warnings += [
            f"A row of {type(value).__qualname__} comes back without its loaded relationship {name!r}. "
            "Return the related rows beside it, or add it to a session to load them again."
            for name in row.relationships
        ]
        return row

    def _formed(self, value: Any, layout: Layout, form: Form) -> Any:
        content, warned = form.dump(value), len(self.warnings)
        if layout.base is datetime or layout.base is time:
            content = (*content[:-1], self._zone(value))
        try:
            own = self._own(value, layout, form, content)
        except (_Refusal, RecursionError):
            del self.warnings[warned:]
            if isinstance(value, dict | bytes | bytearray):
                return self._as_plain(value)
            if hasattr(type(value), "__get_pydantic_core_schema__"):
                return self._adapted(value)
            if form is ARRAY:  # such as a masked array, whose attributes would tell its user nothing
                raise _Refusal(value) from None
            raise
        if layout.base is defaultdict:
            return [layout.tag, [self.freeze(content[0]), self._factory(content[1])], *own]
        return [layout.tag, list(map(self.freeze, content)), *own]

    def _own(self, value: Any, layout: Layout, form: Form, content: tuple[Any, ...]) -> list[Any]:
        """The class and the attributes, unless the form says it all."""
        kind = type(value)
        attributes = attributes_of(value, layout.slots, form.covered)
        if form.library:
            rebuilt = form.load(layout.base, layout.base, *content)
            if type(rebuilt) is not kind:
                raise _Refusal(value)
            added = {
                name: item
                for name, item in attributes.items()
                if name[0] != "_" and not hasattr(rebuilt, name)
            }
            return [None, self._named(added)] if added else []
        if kind is layout.base and not attributes:
            return []
        try:  # a subclass that is written in C holds more than its base can see
            rebuilt = form.load(layout.base, kind, *content)
            set_attributes(rebuilt, layout.slots, attributes)
        except (AttributeError, TypeError):
            rebuilt = None
        if type(rebuilt) is not kind:
            raise _Refusal(value)
        if kind.__dictoffset__ and vars(value) is value:  # a dict whose keys are its attributes
            return [self._path(kind), None]
        return [
            self._path(kind),
            self._others(kind, attributes) if form is SECRET else self._named(attributes),
        ]

    def _as_plain(self, value: Any) -> Any:
        """Without all its attributes a subclass might not work, whereas its base does."""
        plain = dict(value.items()) if isinstance(value, dict) else bytes(value)
        name = type(plain).__name__
        self.warnings.append(
            f"An instance of {type(value).__qualname__} holds more than data, so it comes back as a plain {name}. "
            f"Return {name}(value), or keep only data in its attributes."
        )
        return self.freeze(plain)

    def _zone(self, value: Any) -> Any:
        zone = value.tzinfo
        kind: Any = type(zone)
        if zone is None or zone is UTC or (layout_of(kind).base is kind and getattr(zone, "key", True)):
            return zone
        self.warnings.append(
            f"A time zone of type {kind.__qualname__} comes back as a fixed offset, without daylight saving. "
            "Use zoneinfo.ZoneInfo(name) or datetime.timezone instead."
        )
        offset, name = value.utcoffset(), None
        with suppress(NotImplementedError):
            name = value.tzname()
        return None if offset is None else timezone(offset, name) if name else timezone(offset)

    def _factory(self, factory: Any) -> Any:
        if factory is None:
            return None
        if isinstance(factory, type):
            return ["class", self._path(factory)]
        path = [getattr(factory, "__module__", None) or "", getattr(factory, "__qualname__", "")]
        if loaded(*path) == factory:
            return ["function", path]
        self.warnings.append(
            "A defaultdict comes back without its factory, which has no name to be found by. "
            "Use a class or a module-level function in place of a lambda."
        )
        return None

    def _adapted(self, value: Any) -> Any:
        kind: Any = type(value)
        try:
            dumped = _adapter(kind).dump_python(value, mode="json", warnings="error")
        except Exception:
            dumped = value
        if dumped is value:
            raise _Refusal(value)
        try:
            back = _adapter(kind).validate_python(dumped)
            loss = (
                ""
                if type(back) is kind and _is_same(value, back)
                else "comes back changed by its Pydantic schema"
            )
        except Exception:
            loss = "is not read back by its Pydantic schema, so a rerun will fail"
        if loss:
            self.warnings.append(f"An instance of {kind.__qualname__} {loss}. {_REMEDY}")
        return ["value", self.freeze(dumped), self._path(kind)]


def _is_same(value: Any, back: Any) -> bool:
    """Many classes have no `__eq__`, and an `__eq__` may overlook public attributes."""
    kind: Any = type(value)
    before, after = (attributes_of(each, layout_of(kind).slots) for each in (value, back))
    if kind.__eq__ is object.__eq__:
        return before == after
    public = [name for name in before if name[0] != "_" and not hasattr(kind, name)]
    return bool(back == value) and all(name in after and before[name] == after[name] for name in public)


def _is_set(value: Any, field: str) -> bool:
    declared = getattr(type(value), field, None)
    return hasattr(value, field) and not (isinstance(declared, property) and declared.fset is None)


def _shown(key: Any) -> str:
    return quoted(key) if type(key) in (str, int) else f"<{type(key).__qualname__}>"


def _allows_extra(kind: Any) -> bool:
    return bool(kind.model_config.get("extra") == "allow")


# Reading


class SnapshotReader:
    """Turns what a `SnapshotWriter` made back into a value, looking each class up once."""

    def __init__(self) -> None:
        self._classes: dict[Any, Any] = {}

    def thaw(self, frozen: Any) -> Any:
        """Raises an exception of no particular class if a type is gone or no longer fits."""
        if not isinstance(frozen, list):
            return frozen
        tag, content, *rest = frozen
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(self.thaw, content))
        if tag in FORMS:
            return self._formed(tag, content, *rest)
        match tag:
            case "dict":
                pairs = [(self.thaw(key), self.thaw(item)) for key, item in content]
                return _MAPPINGS.get(rest[0], dict)(pairs)
            case "fields":
                return self._fields(content, *rest)
            case "bytes":
                return base64.b64decode(content)
            case "text":
                return self.thaw(content).decode(errors="surrogatepass")
            case "member":
                return self.find_class(rest[0]).__members__[content]
            case "value":
                kind, content = self.find_class(rest[0]), self.thaw(content)
                return kind(content) if issubclass(kind, Enum) else _adapter(kind).validate_python(content)
            case "class":
                return self.find_class(content)
            case "function":
                if not callable(found := imported(*content)):
                    raise LookupError(f"the function {content[1]} no longer exists in {content[0]}")
                return found
        raise ValueError(f"the tag {tag!r} is unknown")

    def find_class(self, path: list[Any]) -> Any:
        """The class that `path_of` named. Raises LookupError if it is gone."""
        module, name, *generic = path
        key = repr(path) if generic else (module, name)
        if key not in self._classes:
            if generic and issubclass(origin := self.find_class(generic[0]), BaseModel):
                self._classes[key] = origin[tuple(map(self.find_class, generic[1:]))]
            else:
                self._classes[key] = _find_class_or_origin(module, name)
        return self._classes[key]

    def _generic(self, described: list[Any], path: list[Any]) -> Any:
        if (key := repr([described, path])) not in self._classes:
            try:
                self._classes[key] = classes.make_type(described)
            except Exception:
                self._classes[key] = self.find_class(path)
        return self._classes[key]

    def _named(self, members: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(members, map(self.thaw, members.values()), strict=True))

    def _formed(self, tag: str, content: list[Any], path: Any = None, attributes: Any = None) -> Any:
        base = self.find_class(tag.rsplit(".", 1))
        kind = self.find_class(path) if path else base
        if not issubclass(kind, base):
            raise TypeError(f"{kind.__name__} is no longer a {base.__name__}")
        built = FORMS[tag].load(base, kind, *map(self.thaw, content))
        if attributes:
            set_attributes(built, layout_of(kind).slots, self._named(attributes))
        elif path and attributes is None:
            object.__setattr__(built, "__dict__", built)
        return built

    def _fields(self, content: dict[str, Any], path: list[Any], given: list[str], details: Any = None) -> Any:
        """Validators and `__post_init__` have had their turn, and a second one might change the value."""
        details = details or {}
        kind = self._generic(details["generic"], path) if "generic" in details else self.find_class(path)
        layout, recorded = layout_of(kind), self._named(content)
        # Older records have this tag for any dataclass, and for any tuple with `_asdict`.
        if layout.fields is None and layout.base is tuple and hasattr(kind, "_asdict"):
            return kind(**recorded)
        declared = dataclass_fields(kind) if layout.fields is None else layout.fields
        fields, unknown = _fit(kind, declared, recorded, details.get("unset", ()))
        if layout.base is tuple:
            if unknown:
                raise TypeError(f"{kind.__name__} no longer has the field {min(unknown)!r}")
            built = tuple.__new__(kind, [fields[name] for name in declared])
        else:
            built = rows.new_row(kind) if layout.table else new(kind)
        if layout.base is BaseModel:
            extra = unknown if _allows_extra(kind) else None
            _fill_model(built, fields, given, self.thaw(details["extra"]) if "extra" in details else extra)
            if kind.__pydantic_post_init__:
                self._set_private(built, content, given)
        elif layout.table:
            vars(built).update(fields)
        elif layout.base is not tuple:
            for name, item in fields.items():
                object.__setattr__(built, name, item)
        if "attributes" in details:
            set_attributes(built, layout.slots, self._named(details["attributes"]))
        if layout.table:
            rows.attach_row(built, self.thaw(details.get("row")))
        return built

    def _set_private(self, model: Any, content: dict[str, Any], given: list[str]) -> None:
        """Private attributes come from `model_post_init`. What that does to fields is in the record already."""
        model.model_post_init(None)
        if model.model_post_init.__name__ == "init_private_attributes":  # Pydantic's own
            return
        object.__setattr__(model, "__pydantic_fields_set__", set(given))
        for name in content.keys() & type(model).model_fields.keys():
            with suppress(_Refusal, KeyError):
                if SnapshotWriter().freeze(vars(model)[name]) == content[name]:
                    continue
            vars(model)[name] = self.thaw(content[name])


def _find_class_or_origin(module: str, name: str) -> Any:
    """A generic model that cannot be made again gives way to its origin, whose instances are equal to its own."""
    try:
        return classes.find_class(module, name)
    except LookupError:
        if "[" not in name:
            raise
    return classes.find_class(module, name.partition("[")[0])


def _fill_model(model: Any, fields: dict[str, Any], given: list[str], extra: dict[str, Any] | None) -> None:
    """`model_construct` would mistake a name for another field's alias."""
    vars(model).update(fields)
    object.__setattr__(model, "__pydantic_fields_set__", set(given))
    if not model.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_extra__", extra)
        object.__setattr__(model, "__pydantic_private__", None)


def _fit(
    kind: Any, declared: dict[str, Any], recorded: dict[str, Any], unset: Iterable[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of a class that may have changed since, and what the record has besides."""
    if recorded.keys() == declared.keys():
        return recorded, {}
    fields, unknown = {}, {name: item for name, item in recorded.items() if name not in declared}
    for name, field in declared.items():
        if name in recorded:
            fields[name] = recorded[name]
        elif name in unset:
            continue
        elif issubclass(kind, BaseModel):
            aliases = [field.alias, *getattr(field.validation_alias, "choices", [field.validation_alias])]
            if alias := next((each for each in aliases if isinstance(each, str) and each in unknown), None):
                fields[name] = unknown.pop(alias)
            elif not field.is_required():
                fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
        elif field is None:
            if name in kind._field_defaults:
                fields[name] = kind._field_defaults[name]
        elif field.default_factory is not dataclasses.MISSING:
            fields[name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            fields[name] = field.default
        if name not in fields:
            raise TypeError(f"{kind.__name__} now needs the field {name!r}")
    return fields, unknown


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a model, a dataclass or a named tuple. Stored step identities depend on the result."""
    if isinstance(value, BaseModel):
        return dict(BaseModel.__iter__(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
