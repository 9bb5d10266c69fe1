"""What was released keeps working, and the manual teaches nothing else."""

import ast
import inspect
import re
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

import agentserve
from agentserve import Client, TaskHandle, TokenSource, messages, testing
from agentserve.cli import output
from agentserve.cli.commands import health, validate
from agentserve.client.options import Options
from agentserve.core import problems
from agentserve.core.calls import Event
from agentserve.core.context import Context
from agentserve.server.settings import environment
from agentserve.server.settings.model import Settings
from agentserve.transports.http.app import HttpApp
from tests.support import manual
from tests.support.processes import ROOT
from tests.surface import commands, names, snapshot, wire
from tests.surface.__main__ import record
from tests.surface.reading import read_surface

PUBLIC = {module.__name__: module.__all__ for module in (agentserve, messages, testing)}
STUBS = "agentserve.transports.grpc.agent_pb2"


def test_the_surface_is_as_recorded():
    recorded, found = snapshot.load(), read_surface()
    if broken := snapshot.breaks(recorded, found):
        pytest.fail("\n".join(["These break what was released:", *broken]), pytrace=False)
    if added := snapshot.additions(recorded, found):
        pytest.fail(
            "\n".join(["Run `python -m tests.surface` to record these for good:", *added]), pytrace=False
        )


def breaks_after(change, read):
    before = read_surface([read])
    change()
    return snapshot.breaks(before, read_surface([read]))


async def renamed(self, value, question=None): ...
async def reordered(self, question=None, data=None): ...
async def keyword_only(self, data, *, question=None): ...
async def no_longer_optional(self, data, question): ...
async def newly_required(self, data, question=None, *, reason): ...
async def widened(self, data=None, question=None, reason=None, *, quietly=False): ...
def no_longer_async(self, data, question=None): ...


@pytest.mark.parametrize(
    ("method", "told"),
    [
        (renamed, "answer > data= was removed or renamed"),
        (reordered, "question= was 'positional or keyword 2' and is now 'positional or keyword 1'"),
        (keyword_only, "question= was 'positional or keyword 2' and is now 'keyword'"),
        (no_longer_optional, "is now 'positional or keyword 2, required'"),
        (newly_required, "answer > reason= is new and required"),
        (no_longer_async, "answer was 'async function' and is now 'function'"),
        (widened, None),
    ],
)
def test_a_changed_signature_is_named(monkeypatch, method, told):
    broken = "\n".join(breaks_after(lambda: monkeypatch.setattr(TaskHandle, "answer", method), names.exports))
    assert (told in broken and "python TaskHandle > answer" in broken) if told else not broken


def test_a_lost_export_member_or_option_is_named(monkeypatch):
    def change():
        monkeypatch.setattr(agentserve, "__all__", [name for name in agentserve.__all__ if name != "JWT"])
        monkeypatch.delattr(Client, "aclose")
        monkeypatch.delitem(Options.__annotations__, "webhook")
        monkeypatch.setattr(TokenSource.forget, "__isabstractmethod__", True, raising=False)

    assert {
        "python JWT was removed or renamed",
        "python Client > aclose was removed or renamed",
        "python Client > call > webhook= was removed or renamed",
        "python TokenSource > forget was 'function' and is now 'function, required'",
    } <= set(breaks_after(change, names.exports))


def test_a_lost_or_newly_required_flag_is_named(monkeypatch):
    def before(quiet: bool = False): ...
    def after(port: int): ...

    monkeypatch.setattr(health, "command", before)
    broken = breaks_after(lambda: monkeypatch.setattr(health, "command", after), commands.flags)
    assert "command agentserve health > --quiet was removed or renamed" in broken
    assert "command agentserve health > <port> is new and required" in broken


def test_a_changed_default_of_an_argument_or_a_setting_is_named(monkeypatch):
    def change():
        monkeypatch.setattr(TaskHandle.watch, "__defaults__", (1,))
        monkeypatch.setattr(Settings.model_fields["port"], "default", 443)

    assert breaks_after(change, names.exports) == [
        "python Server > port= > default was '8443' and is now '443'",
        "python TaskHandle > watch > after= > default was '0' and is now '1'",
    ]


def test_a_changed_default_of_a_flag_is_named(monkeypatch):
    def before(tries: int = 1): ...
    def after(tries: int = 2): ...

    monkeypatch.setattr(health, "command", before)
    assert breaks_after(lambda: monkeypatch.setattr(health, "command", after), commands.flags) == [
        "command agentserve health > --tries > default was '1' and is now '2'"
    ]


def test_a_changed_exit_code_is_named(monkeypatch):
    def change():
        monkeypatch.setattr(output, "UNREACHABLE", 4)
        monkeypatch.setattr(validate, "REFUSED", 5)

    assert {
        "exit on HostNotFound was '3' and is now '4'",
        "exit 1 from validate was removed or renamed",
    } <= set(breaks_after(change, commands.exit_codes))


def test_a_renamed_meta_key_is_named(monkeypatch):
    def change():
        for module in [module for name, module in sys.modules.items() if name.startswith("agentserve.")]:
            if vars(module).get("CHAIN") == "agent-call-chain":
                monkeypatch.setattr(module, "CHAIN", "call-chain")

    assert breaks_after(change, wire.meta_keys) == ["meta agent-call-chain was removed or renamed"]


def test_every_meta_key_in_the_manual_is_recorded():
    table = (ROOT / "docs/wire.md").read_text().split("| Meta | Meaning |")[1].split("\n\n")[0]
    keys = re.findall(r"`(.+?)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.M)))
    assert keys and {f"meta {key}" for key in keys} <= snapshot.load().keys()


def test_each_blocking_class_has_the_members_and_parameters_of_its_async_twin():
    recorded = snapshot.load()
    renamed = {"aclose": "close", "__aenter__": "__enter__"}

    def members(owner):
        return {
            " > ".join(renamed.get(part, part) for part in name.split(" > ")[1:]): kind.removeprefix("async ")
            for name, kind in recorded.items()
            if name.startswith(f"{owner} > ") and name.split(" > ")[1].isidentifier()
        }

    twins = [name for name, kind in recorded.items() if kind == "class" and "Sync" in name]
    assert twins
    for twin in twins:
        assert members(twin) == members(twin.replace("Sync", "")), twin


def test_a_lost_variable_is_named(monkeypatch):
    broken = breaks_after(lambda: monkeypatch.setattr(environment, "PREFIX", "OTHER_"), commands.variables)
    assert "variable AGENTSERVE_GRACE was removed or renamed" in broken


def test_a_lost_route_op_or_event_is_named(monkeypatch):
    route = HttpApp.route

    async def confidence(self, value):
        await self._emit(Event.of("certainty", value))

    def change():
        monkeypatch.setattr(
            HttpApp, "route", lambda app, path, *rest: route(app, path.replace("healthz", "up"), *rest)
        )
        monkeypatch.setattr(wire.connection, "FOLLOW_UPS", wire.connection.FOLLOW_UPS - {"end"})
        monkeypatch.setattr(Context, "confidence", confidence)

    assert breaks_after(change, wire.served) == [
        f"{name} was removed or renamed"
        for name in ("event confidence", "op end", "route GET /healthz", "route HEAD /healthz")
    ]


def test_a_changed_problem_code_is_named(monkeypatch):
    row = problems.STATUSES[410]._replace(codes=("expired",))
    broken = breaks_after(lambda: monkeypatch.setitem(problems.STATUSES, 410, row), wire.problems)
    assert "problem 410 gone was removed or renamed" in broken


def test_a_renumbered_proto_field_is_named(monkeypatch):
    file = FileDescriptorProto.FromString(wire.agent_pb2.DESCRIPTOR.serialized_pb)
    next(message for message in file.message_type if message.name == "Call").field[0].number = 99
    changed = type("File", (), {"serialized_pb": file.SerializeToString()})
    assert breaks_after(lambda: monkeypatch.setattr(wire.agent_pb2, "DESCRIPTOR", changed), wire.proto) == [
        "proto agentserve.v1.Call > agent was '1, string' and is now '99, string'"
    ]


def test_additions_are_recorded_and_breaks_are_not(tmp_path):
    file, grown = tmp_path / "surface.txt", {"python a": "function", "python a > b=": "keyword"}
    record({"python a": "function"}, file)
    record(grown, file)
    with pytest.raises(SystemExit, match="python a > b= was removed"):
        record({"python a": "function"}, file)
    assert snapshot.load(file) == grown


def test_type_checkers_see_the_names_that_are_exported():
    imports = [
        node
        for node in ast.walk(ast.parse(inspect.getsource(agentserve)))
        if isinstance(node, ast.ImportFrom)
    ]
    seen = [alias.name for node in imports if node.module.startswith("agentserve") for alias in node.names]
    assert sorted(seen) == sorted(agentserve.__all__)


def test_the_manual_lists_exactly_the_public_names():
    table = (ROOT / "docs/public.md").read_text().split("| To | Names |")[1].split("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(
        name for listed in PUBLIC.values() for name in listed
    )


def test_the_manual_and_the_examples_use_only_public_names():
    internal = "|".join(
        path.name for path in (ROOT / "agentserve").iterdir() if (path / "__init__.py").exists()
    )
    # The one example for those who work on the inside.
    [inside] = manual.examples("architecture.md", ROOT / "tests/behaviour/test_operations.py")
    wrong = []
    for file in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py")]:
        text = file.read_text().replace(STUBS, "").replace(inside, "")
        for module, listed in re.findall(r"from (agentserve\S*) import (\([^)]*\)|[\w, ]+)", text):
            unknown = set(re.findall(r"(\w+)(?: as \w+)?", listed)) - set(PUBLIC.get(module, ()))
            wrong += [f"{file.name}: {module}.{name}" for name in unknown]
        wrong += [
            f"{file.name}: {found[0]}" for found in re.finditer(rf"agentserve\.({internal})\.\w+", text)
        ]
    assert wrong == []
