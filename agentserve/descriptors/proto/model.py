"""An agent's typed gRPC service, as the published file, reflection and the codec all read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from agentserve.core.definition.catalog import CompiledSkill

Scalar: TypeAlias = Literal["string", "bytes", "bool", "int64", "uint64", "double", "json"]
Form: TypeAlias = Literal["single", "list", "map"]


@dataclass(eq=False, slots=True)
class Enum:
    name: str
    unspecified: str
    values: dict[str, tuple[str, int]]  # each JSON string's name and number
    texts: dict[int, str]
    description: str = ""


@dataclass(eq=False, slots=True)
class Field:
    key: str  # its name in JSON
    name: str
    number: int
    type: Scalar | Enum | ProtoMessage
    form: Form = "single"
    description: str = ""
    optional: bool = False  # protobuf tells an unset scalar from its zero only with this label
    required: bool = False
    nullable: bool = False
    # Flags for the values that would otherwise look the same as leaving the field out.
    if_null: Field | None = None
    if_empty: Field | None = None


@dataclass(eq=False, slots=True)
class ProtoMessage:
    name: str
    description: str = ""
    fields: list[Field] = field(default_factory=list)
    box: bool = False  # stands for the value of its one field, not for an object
    oneof: str | None = None  # the name of a oneof around a box's fields, where it has a choice of values
    closed: bool = False  # unknown fields are refused
    extras: Field | None = None  # members beyond the declared ones
    restarted: Field | None = None

    def holds(self, key: str) -> bool:
        return any(each.key == key for each in self.fields)

    def declared(self) -> list[Field]:
        own = (part for each in self.fields for part in (each, each.if_null, each.if_empty))
        return [each for each in (*own, self.extras, self.restarted) if each is not None]


@dataclass(eq=False, slots=True)
class ProtoMethod:
    name: str
    skill: CompiledSkill
    request: ProtoMessage
    response: ProtoMessage


@dataclass(eq=False, slots=True)
class ProtoService:
    package: str
    name: str
    methods: dict[str, ProtoMethod] = field(default_factory=dict)
    messages: list[ProtoMessage] = field(default_factory=list)
    enums: list[Enum] = field(default_factory=list)
