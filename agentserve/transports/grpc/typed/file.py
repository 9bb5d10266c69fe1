"""An agent's typed service as the file descriptor that protoc would make of its agent.proto."""

from __future__ import annotations

from google.protobuf import descriptor_pb2

from agentserve.descriptors.proto.model import Field, ProtoMessage, ProtoService
from agentserve.descriptors.proto.names import file_of

_Field = descriptor_pb2.FieldDescriptorProto


def file_descriptor(service: ProtoService) -> descriptor_pb2.FileDescriptorProto:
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
