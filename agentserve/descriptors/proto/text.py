"""An agent's typed gRPC service as the text of a proto file, which needs no other file."""

from __future__ import annotations

from collections.abc import Iterator

from agentserve.core.definition.catalog import CompiledAgent
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.proto.model import Enum, Field, ProtoMessage, ProtoMethod, ProtoService
from agentserve.descriptors.proto.types import typed_service

_JAVA_KEYWORDS = frozenset(
    "abstract assert boolean break byte case catch char class const continue default do double else enum "  # noqa: SIM905
    "extends false final finally float for goto if implements import instanceof int interface long native "
    "new null package private protected public return short static strictfp super switch synchronized this "
    "throw throws transient true try void volatile while".split()
)
_GUIDE = """\
Numbers are derived from names, so they stay the same when a field is added or moved.
A field named *_json holds JSON text, whose schema is in the agent's descriptor, agent.json.
A failed call ends with a status whose details hold an agentserve.v1.Problem."""
_TASK = "Runs as a task, whose id is in the response header task-id. Send that header to follow it again."


def proto(agent: CompiledAgent, addresses: Addresses) -> str:
    service = typed_service(agent)
    segments = service.package.split(".")
    java = ".".join(f"{segment}_" if segment in _JAVA_KEYWORDS else segment for segment in segments)
    served = f", served at {addresses.grpc}" if addresses.grpc else ""
    lines = [
        *_comment(f"Agent {agent.key} {agent.definition.version}{served}.\n\n{_GUIDE}"),
        'syntax = "proto3";\n',
        f"package {service.package};\n",
        f'option go_package = "{"/".join(segments)};{segments[-2]}{segments[-1]}";',
        "option java_multiple_files = true;",
        f'option java_package = "{java}";\n',
        *_comment(agent.description),
        f"service {service.name} {{",
        "\n\n".join("\n".join(_method(method, service)) for method in service.methods.values()),
        "}",
        *(line for message in service.messages for line in _message(message, service)),
        *(line for enum in service.enums for line in _enum(enum)),
    ]
    return "\n".join(lines) + "\n"


def _method(method: ProtoMethod, service: ProtoService) -> Iterator[str]:
    skill = method.skill
    request = ("stream " if skill.signature.input else "") + _reference(method.request, service)
    response = ("stream " if skill.signature.streams else "") + _reference(method.response, service)
    yield from _comment(skill.description + (f"\n{_TASK}" if skill.task else ""), "  ")
    declaration = f"  rpc {method.name}({request}) returns ({response})"
    if "deprecated" in (skill.options.get("status"), skill.agent.definition.status):
        yield f"{declaration} {{\n    option deprecated = true;\n  }}"
    else:
        yield f"{declaration};"


def _message(message: ProtoMessage, service: ProtoService) -> Iterator[str]:
    yield ""
    yield from _comment(message.description)
    yield f"message {message.name} {{"
    choices = message.fields if message.oneof else []
    if choices:
        yield f"  oneof {message.oneof} {{"
        yield from _fields(choices, service, "    ")
        yield "  }"
    yield from _fields([field for field in message.declared() if field not in choices], service, "  ")
    yield "}"


def _fields(fields: list[Field], service: ProtoService, indent: str) -> Iterator[str]:
    for field in fields:
        yield from _comment(field.description, indent)
        yield f"{indent}{_type(field, service)} {field.name} = {field.number};"


def _enum(enum: Enum) -> Iterator[str]:
    yield ""
    yield from _comment(enum.description)
    yield f"enum {enum.name} {{"
    yield f"  {enum.unspecified} = 0;"
    for text, (name, number) in enum.values.items():
        yield f"  {name} = {number}; // {text!r}"
    yield "}"


def _type(field: Field, service: ProtoService) -> str:
    kind = field.type
    name = ("string" if kind == "json" else kind) if isinstance(kind, str) else _reference(kind, service)
    if field.form != "single":
        return f"repeated {name}" if field.form == "list" else f"map<string, {name}>"
    return f"optional {name}" if field.optional and not isinstance(kind, ProtoMessage) else name


def _reference(kind: ProtoMessage | Enum, service: ProtoService) -> str:
    """A method, or the entry type that protoc makes for a map, would hide a type of its name."""
    hidden = kind.name in service.methods or kind.name.endswith("Entry")
    return f".{service.package}.{kind.name}" if hidden else kind.name


def _comment(text: str, indent: str = "") -> Iterator[str]:
    for line in text.splitlines():
        printable = "".join(character if character.isprintable() else " " for character in line)
        # In generated C++, a backslash at the end would carry the comment into the next line.
        yield f"{indent}// {printable}".rstrip(" \\")
