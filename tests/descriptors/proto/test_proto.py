"""The proto file: its types, names and numbers."""

import inspect
import itertools
from datetime import datetime
from decimal import Decimal
from typing import Literal

import pytest
from google.protobuf import descriptor_pb2
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import create_model
from typing_extensions import TypeAliasType, TypedDict

from agentserve import Agent, Problem, skill
from agentserve.core.definition.catalog import Catalog
from agentserve.descriptors.addresses import Addresses
from agentserve.descriptors.proto import names as proto_names
from agentserve.descriptors.proto.text import proto
from agentserve.descriptors.proto.types import typed_service
from agentserve.transports.grpc.typed.codec import TypedCodec
from tests.support.emitting import shop
from tests.support.varied import varied_agent

Tree = TypeAliasType("Tree", "dict[str, Tree]")
NAMES = st.text("abAB1_-.é名", min_size=1, max_size=4).filter(lambda name: name[0] not in "-.")


def text_of(agent):
    return proto(Catalog(agent).every_version[0], Addresses())


def taking(skill_id="run", /, **types):
    def function(**arguments) -> int: ...

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(name, keyword, annotation=kind) for name, kind in types.items()]
    function.__signature__ = inspect.Signature(parameters, return_annotation=int)
    function.__annotations__ = types
    return skill(function, id=skill_id)


def numbers(file):
    fields = {field.name: field.number for field in file.message_type[0].field}
    return fields | {value.name: value.number for enum in file.enum_type for value in enum.value}


@pytest.fixture
def agrees(compile_proto):
    """protoc compiles the text to the very descriptor that is served."""

    def check(agent):
        compiled = compile_proto(text_of(agent))
        codec = TypedCodec(typed_service(Catalog(agent).every_version[0]))
        served = descriptor_pb2.FileDescriptorProto.FromString(codec.file.serialized_pb)
        for file in (compiled, served):
            file.ClearField("name"), file.ClearField("options")
            for method in file.service[0].method:
                method.ClearField("options")
            for message in file.message_type:
                for field in itertools.chain(message.field, *(entry.field for entry in message.nested_type)):
                    field.ClearField("json_name")
        assert compiled == served
        return compiled

    return check


def test_types_are_real_wherever_protobuf_has_them(agrees):
    agrees(varied_agent())
    text = text_of(varied_agent())
    for declaration in [
        "package agents.varied.v1;",
        "rpc Add(AddRequest) returns (AddResponse);",
        "rpc Count(CountRequest) returns (stream CountResponse);",
        "rpc Total(stream TotalRequest) returns (TotalResponse);",
        "rpc Shout(stream ShoutRequest) returns (stream ShoutResponse);",
        "option deprecated = true;",
        "// The first. Required.\n  optional int64 a =",
        "optional bytes blob =",
        "optional Tone tone =",
        "TONE_VERY_CASUAL =",
        "repeated Node children =",
        "map<string, double> scores =",
        "optional uint64 unsigned =",
        *(f"optional string {name}_json =" for name in ("anything", "either", "pair", "pet", "huge")),
    ]:
        assert declaration in text
    assert text.count("message Node") == text.count("message Box") == 2


def test_one_message_serves_as_input_and_output(agrees):
    bill = create_model("Bill", due=(datetime | None, None), sum=(Decimal, ...), tip=(Decimal | None, None))

    def pay(bill: bill) -> bill: ...

    *_, message = agrees(Agent("a", skills=[pay])).message_type
    assert (message.name, [field.name for field in message.field]) == ("Bill", ["due", "sum", "tip"])


def test_numbers_stay_when_parameters_and_values_are_added_or_moved(compile_proto):
    before = numbers(compile_proto(text_of(Agent("a", skills=[taking(b=int, mode=Literal["x", "y"])]))))
    later = taking(mode=Literal["w", "y", "x"], a=str, b=int)
    after = numbers(compile_proto(text_of(Agent("a", skills=[later]))))
    assert before.items() < after.items()
    # Clients in use depend on these very numbers.
    assert (before["b"], before["RUN_REQUEST_MODE_X"]) == (473769066, 302570699)


@pytest.mark.parametrize("kind", ["field", "enum"])
def test_a_collision_is_refused_by_name_and_renumbers_nothing(kind):
    seen, number_of = {}, getattr(proto_names, f"{kind}_number")
    names = (f"p{index}" for index in itertools.count())
    second = next(name for name in names if seen.setdefault(number_of(name), name) != name)
    first = seen[number_of(second)]
    types = {first: int, second: int} if kind == "field" else {"mode": Literal[first, second]}
    with pytest.raises(Problem, match=f"'{first}' and '{second}' both get the number"):
        text_of(Agent("a", skills=[taking(**types)]))


def test_awkward_names_and_texts_compile(agrees):
    entry = create_model("TagsEntry", __doc__='Ends */ a "comment"\\\r}\x00\u2028message X {', x=(int, ...))
    values = Literal[
        "", "a-b", "a_b", "A B", "aB", "ab", "1", "unspecified", "名", "x\n}", "RUN_REQUEST_MODE_AB"
    ]
    odd = TypedDict("Run", {"": int, "$ref": str, "a b": int, "1st": list[int] | None, "extra_json": int})
    names = [
        "_",
        "__x",
        "_x",
        "x",
        "X",
        "a_b",
        "aB",
        "ab",
        "größe",
        "名前",
        "message",
        "optional",
        "ByteSize",
    ]
    types = dict.fromkeys(names, int) | {"tags": dict[str, entry], "TagsEntry": entry, "mode": values}
    types |= {"odd": odd, "data": object, "data_json": str, "tree": Tree, "own": create_model("RunRequest")}
    ids = ["none", "Run", "run_request", "get_x", "getX", "get-x", "get.x", "get__x", "1", "名", "_"]
    agent = Agent(
        "Büro.1", tenant="default", version="1.0.0-rc.1+b", skills=[taking(**types), *map(taking, ids)]
    )
    file = agrees(agent)
    assert len(file.message_type[0].field) == len(types)
    assert {"x", "a_b", "data_json"} <= {
        f.name for f in file.message_type[0].field if f.type != f.TYPE_MESSAGE
    }


@settings(max_examples=25)
@given(st.sets(NAMES, min_size=2, max_size=12))
def test_any_names_give_a_valid_file_with_nothing_merged(agrees, names):
    names = sorted(names)
    shape = TypedDict(names[0], dict.fromkeys(names, Literal[tuple(names)]))
    file = agrees(Agent(names[0], tenant=names[1], skills=[taking(name, x=shape) for name in names]))
    assert len(file.service[0].method) == len(file.message_type[-1].field) == len(names)


def test_no_two_ids_agents_or_versions_share_a_name():
    names = ["".join(parts) for size in range(4) for parts in itertools.product("abB1_-.", repeat=size)]
    names = [first + rest for first in "aA_1" for rest in names]
    assert len({proto_names.method_of(name) for name in names}) == len(names)
    run = taking()
    agents = [Agent(name, skills=[run]) for name in ("a-b", "a_b", "a__b", "a.b", "A-b", "ab")]
    agents += [Agent("b", tenant=tenant, skills=[run]) for tenant in ("a", "A")]
    versions = ("1.0.0-a.b", "1.0.0-a-b", "1.0.0", "1.1.0", "2.0.0")
    agents += [Agent("c", version=version, skills=[run]) for version in versions]
    packages = [proto_names.package_of(agent) for agent in Catalog(agents).every_version]
    assert len(set(packages)) == len(agents)
    assert packages[-3:] == ["agents.c.v1_0_0", "agents.c.v1", "agents.c.v2"]


def test_chunks_beside_a_result_compile_to_what_is_served(agrees):
    agrees(shop())
    assert "  oneof output {\n    int64 chunk = 1;\n    string result = 5;\n  }\n" in text_of(shop())
