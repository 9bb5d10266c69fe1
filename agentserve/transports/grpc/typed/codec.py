"""The messages of one agent's typed service, to and from JSON values."""

from __future__ import annotations

import base64
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, EncodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.core.values.jsontext import json_pointer
from agentserve.descriptors.proto.model import Enum, Field, ProtoMessage, ProtoService
from agentserve.descriptors.proto.names import file_of

_ABSENT = object()
_Field = descriptor_pb2.FieldDescriptorProto


class _Misfit(Exception):
    """Gathers the path to a value on its way out."""

    def __init__(self, detail: str) -> None:
        self.detail = detail
        self.path: list[str | int] = []


class TypedCodec:
    def __init__(self, service: ProtoService) -> None:
        self.service = service
        self.file = DescriptorPool().AddSerializedFile(file_descriptor(service).SerializeToString())
        self._classes: dict[ProtoMessage, Any] = {}

    def decode(self, shape: ProtoMessage, data: bytes) -> dict[str, Any]:
        """The parameters in a request. Raises `malformed` or `invalid-input`."""
        try:
            return _read(shape, self._class(shape).FromString(data))  # type: ignore[no-any-return]
        except DecodeError:
            detail = f"The message is not a valid {shape.name}, or it is nested too deeply."
            raise Problem.of("malformed", detail) from None
        except _Misfit as misfit:
            error = {"pointer": json_pointer(misfit.path), "detail": misfit.detail}
            summary = f"{error['pointer']}: {misfit.detail}".removeprefix(": ")
            raise Problem.of("invalid-input", f"The input is not valid. {summary}", errors=[error]) from None

    def encode(self, shape: ProtoMessage, text: bytes, restarted: bool = False, key: str = "result") -> bytes:
        """The response that holds a JSON text, as its `chunk` or `result`.

        Raises `internal` for a value that it cannot hold.
        """
        message = self._class(shape)()
        if restarted and shape.restarted is not None:
            message.restarted = True
        try:
            for field in shape.fields:
                if field.key == key:
                    _write_field(field, message, jsontext.loads(text))
            return message.SerializeToString()  # type: ignore[no-any-return]
        except _Misfit as misfit:
            where, why = f" at {quoted(json_pointer(misfit.path))}" if misfit.path else "", misfit.detail
        except (EncodeError, Problem):  # the JSON parser has a limit too
            where, why = "", "is nested too deeply for protobuf"
        detail = f"The skill ran, but its output{where} {why}. AgentService can carry it, as JSON text."
        raise Problem.of("internal", detail)

    def _class(self, shape: ProtoMessage) -> Any:
        if shape not in self._classes:
            descriptor = self.file.message_types_by_name[shape.name]
            self._classes[shape] = message_factory.GetMessageClass(descriptor)
        return self._classes[shape]


def _read(shape: ProtoMessage, message: Any) -> Any:
    if (shape.closed or shape.box) and len(unknown := UnknownFieldSet(message)):
        number = unknown[0].field_number
        raise _Misfit(f"{shape.name} has no field {number} of that type. Generate the client again.")
    if shape.box:
        return _read_field(shape.fields[0], message)
    members = {}
    for field in shape.fields:
        try:
            if (value := _read_field(field, message)) is not _ABSENT:
                members[field.key] = value
        except _Misfit as misfit:
            misfit.path.insert(0, field.key)
            raise
    if shape.extras is not None and (text := getattr(message, shape.extras.name)):
        extras = _read_value("json", text)
        if not isinstance(extras, dict) or any(field.key in extras for field in shape.fields):
            raise _Misfit(f"{shape.extras.name} is a JSON object of members that have no field of their own.")
        members |= extras
    return members


def _read_field(field: Field, message: Any) -> Any:
    held = getattr(message, field.name)
    if field.form == "single":
        present = not field.optional or message.HasField(field.name)
    else:
        present = len(held) > 0 or (field.if_empty is not None and getattr(message, field.if_empty.name))
    if field.if_null is not None and getattr(message, field.if_null.name):
        if present:
            raise _Misfit(f"Set {field.name} or {field.if_null.name}, not both.")
        return None
    if not present:
        if field.required and field.nullable:
            return None
        if not field.required or field.form == "single":
            return _ABSENT  # so that its default applies, or validation finds it missing
    if field.form == "single":
        return _read_value(field.type, held)
    if field.form == "list":
        if field.type in ("string", "int64", "uint64", "double", "bool"):
            return list(held)
        return [_read_item(field, index, item) for index, item in enumerate(held)]
    return {key: _read_item(field, key, held[key]) for key in sorted(held)}  # a map has no order of its own


def _read_item(field: Field, step: str | int, held: Any) -> Any:
    try:
        return _read_value(field.type, held)
    except _Misfit as misfit:
        misfit.path.insert(0, step)
        raise


def _read_value(kind: str | Enum | ProtoMessage, held: Any) -> Any:
    if isinstance(kind, ProtoMessage):
        return _read(kind, held)
    if isinstance(kind, Enum):
        if held not in kind.texts:
            raise _Misfit(f"{held or kind.unspecified} is not a value of {kind.name}.")
        return kind.texts[held]
    if kind == "json":
        try:
            return jsontext.loads(held.encode(), "The field")
        except Problem as problem:
            raise _Misfit(problem.detail) from None
    return base64.b64encode(held).decode() if kind == "bytes" else held


def _write(shape: ProtoMessage, message: Any, value: Any) -> None:
    if shape.box:
        for field in shape.fields:
            _write_field(field, message, value)
        return
    if not isinstance(value, dict):
        raise _Misfit(f"does not fit {shape.name}")
    for field in shape.fields:
        if field.key in value:
            try:
                _write_field(field, message, value.pop(field.key))
            except _Misfit as misfit:
                misfit.path.insert(0, field.key)
                raise
    if value and shape.extras is not None:
        setattr(message, shape.extras.name, jsontext.dumps(value))


def _write_field(field: Field, message: Any, value: Any) -> None:
    kind = field.type
    if value is None and field.nullable:
        if field.if_null is not None:
            setattr(message, field.if_null.name, True)
        return
    try:
        if field.form == "single" and not isinstance(kind, ProtoMessage):
            setattr(message, field.name, _scalar(kind, value))
            return
        held = getattr(message, field.name)
        if not isinstance(kind, ProtoMessage):
            if field.form == "list":
                held.extend([_scalar(kind, item) for item in value])
            else:
                held.update({key: _scalar(kind, item) for key, item in value.items()})
        elif field.form == "single":
            held.SetInParent()
            _write(kind, held, value)
        else:
            for step, item in enumerate(value) if field.form == "list" else value.items():
                try:
                    _write(kind, held.add() if field.form == "list" else held[step], item)
                except _Misfit as misfit:
                    misfit.path.insert(0, step)
                    raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise _Misfit(f"does not fit {kind if isinstance(kind, str) else kind.name}") from None
    if field.if_empty is not None and not value:
        setattr(message, field.if_empty.name, True)


def _scalar(kind: str | Enum, value: Any) -> Any:
    if isinstance(kind, Enum):
        return kind.values[value][1]
    if kind == "json":
        return jsontext.dumps(value)
    if kind == "double" and float(value) != value:
        raise ValueError("it would be rounded")
    return base64.b64decode(value) if kind == "bytes" else value


def file_descriptor(service: ProtoService) -> descriptor_pb2.FileDescriptorProto:
    """An agent's typed service as the file descriptor that protoc would make of its agent.proto."""
    package = service.package
    file = descriptor_pb2.FileDescriptorProto(name=file_of(package), package=package, syntax="proto3")
    for shape in service.messages:
        message = file.message_type.add(name=shape.name)
        for field in shape.declared():
            _declare(field, message, package)
        if shape.oneof:
            message.oneof_decl.add(name=shape.oneof)
            for declared in message.field[: len(shape.fields)]:
                declared.oneof_index = 0
    for enum in service.enums:
        values = file.enum_type.add(name=enum.name).value
        for name, number in [(enum.unspecified, 0), *enum.values.values()]:
            values.add(name=name, number=number)
    methods = file.service.add(name=service.name).method
    for method in service.methods.values():
        methods.add(
            name=method.name,
            input_type=f".{package}.{method.request.name}",
            output_type=f".{package}.{method.response.name}",
            client_streaming=method.skill.signature.input is not None or None,
            server_streaming=method.skill.signature.streams or None,
        )
    return file


def _declare(field: Field, message: descriptor_pb2.DescriptorProto, package: str) -> None:
    """As protoc does, with an entry type for a map and a oneof for an optional field."""
    kind = field.type
    label = _Field.LABEL_OPTIONAL if field.form == "single" else _Field.LABEL_REPEATED
    typed = declared = message.field.add(name=field.name, number=field.number, label=label)
    if field.form == "map":
        name = "".join(word[0].upper() + word[1:] for word in field.name.split("_")) + "Entry"
        entry = message.nested_type.add(name=name)
        entry.options.map_entry = True
        entry.field.add(name="key", number=1, label=_Field.LABEL_OPTIONAL, type=_Field.TYPE_STRING)
        typed = entry.field.add(name="value", number=2, label=_Field.LABEL_OPTIONAL)
        declared.type, declared.type_name = _Field.TYPE_MESSAGE, f".{package}.{message.name}.{name}"
    elif field.optional and not isinstance(kind, ProtoMessage):
        declared.proto3_optional, declared.oneof_index = True, len(message.oneof_decl)
        message.oneof_decl.add(name=f"_{field.name}")
    if isinstance(kind, str):
        typed.type = _Field.Type.Value("TYPE_STRING" if kind == "json" else f"TYPE_{kind.upper()}")
    else:
        typed.type = _Field.TYPE_MESSAGE if isinstance(kind, ProtoMessage) else _Field.TYPE_ENUM
        typed.type_name = f".{package}.{kind.name}"
