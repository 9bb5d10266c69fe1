"""The libraries of a typical project as steps' results, arguments and exceptions, across a killed server."""

import json
import time
from types import SimpleNamespace
from typing import Generic, Literal, TypeVar

import pytest
from langchain_core.messages import HumanMessage
from pydantic import BaseModel

from agentserve import SyncClient
from agentserve.client.net.guard import LOOPBACK
from agentserve.tasks.workflow.arguments import digest, identity_of
from agentserve.tasks.workflow.recording.snapshots import freeze, thaw
from tests.support import library_values as values
from tests.support.library_app import ARGUMENTS
from tests.support.processes import FREE_PORTS, ServerProcess
from tests.support.replay_app import effects
from tests.support.step_values import REMEDY

T = TypeVar("T")
RETURNED = [
    "array",
    "numbers",
    "SQLModel row",
    "declarative row",
    "RowMapping",
    "frozen",
    "document",
]
RETURNED += [
    "completion",
    "parsed completion",
    "parsed response",
    "embeddings",
    "message",
    "parsed message",
    "models",
]
CASES = {"result": values.WHOLE, "failure": values.FAILING, "argument": ARGUMENTS, "returned": RETURNED}


@pytest.fixture(scope="module")
def crash(tmp_path_factory):
    """Every case runs until its gate, where the server is killed. A new one ends them."""
    folder = tmp_path_factory.mktemp("libraries")
    flags = ["--no-tls", "--no-grpc", "--no-unix", "--lease", 2, "--state-dir", folder / "state", *FREE_PORTS]
    started = []

    def start():
        command = ["run", "tests.support.library_app:agent", *flags]
        started.append(ServerProcess(command, folder, env={"AGENTSERVE_MQTT": "off"}))
        return f"agent+{started[-1].ready().addresses.http}/libraries"

    try:
        with SyncClient(allow_networks=LOOPBACK) as client:
            uri = start()
            ids = {
                (skill, name): client.submit(f"{uri}/{skill}", {"name": name}).id
                for skill, names in CASES.items()
                for name in names
            }
            for (skill, name), task in ids.items():
                while not (folder / f"{skill} {name}.waits").exists():
                    assert client.task(uri, task).status() != "failed", started[0].stderr
                    time.sleep(0.02)
            started[0].kill()
            (folder / "open").touch()
            uri = start()
            yield SimpleNamespace(
                result=lambda *case: client.task(uri, ids[case]).result(),
                direct=lambda name: client.call(f"{uri}/direct", {"name": name}),
                seen=lambda skill, name: effects(f"seen {skill} {name}", folder),
                runs=lambda step: effects("steps", folder).count(step),
                log=started[0].stderr,
                store=b"".join(path.read_bytes() for path in (folder / "state").rglob("tasks.db*")),
            )
    finally:
        for server in started:
            server.kill()


@pytest.mark.parametrize(("skill", "name"), [(skill, name) for skill in CASES for name in CASES[skill]])
def test_a_rerun_sees_what_the_first_run_did(crash, skill, name):
    result = crash.result(skill, name)
    if skill == "argument":
        assert (result, [crash.runs(f"argument {name} {n}") for n in (1, 2)]) == ([1, 2], [1, 1])
    elif skill == "returned":
        assert result == crash.direct(name)
    else:
        first, second = crash.seen(skill, name)
        assert first == second
        steps = ["make", "pass"] if skill == "result" else ["raise"]
        assert {crash.runs(f"{step} {name}") for step in steps} == {1}


def test_nothing_is_warned_of_and_no_credential_is_stored(crash):
    assert "WARNING" not in crash.log
    assert b"req_1" in crash.store and b"set-cookie" not in crash.store and b"Bearer" not in crash.store


@pytest.mark.parametrize("name", values.REFUSED)
def test_a_refusal_gives_the_place_the_type_and_the_remedy(name):
    make, fault, remedy = values.REFUSED[name]
    with pytest.raises(TypeError, match=REMEDY) as caught:
        freeze(make())
    assert fault in str(caught.value) and remedy in str(caught.value)


@pytest.mark.parametrize("sdk", [values.gpt, values.claude])
def test_a_page_keeps_its_items_and_warns_that_it_loses_its_client(sdk):
    page, warnings = sdk().models.list(), []
    frozen = freeze(page, warnings.append)
    assert list(thaw(frozen)) == list(page) and b"hush" not in frozen
    assert len(warnings) == 1 and "list(page)" in warnings[0]


class Reply(BaseModel, Generic[T]):
    content: T


@pytest.mark.parametrize("argument", [list[int], int | None, dict[str, Reply[list[int]]], Reply[int | str]])
def test_a_generic_model_is_made_again_from_its_arguments(argument):
    frozen = freeze(Reply[argument].model_construct(content=1))
    assert type(thaw(frozen.replace(b'"Reply[', b'"Gone['))) is Reply[argument]


def test_a_generic_model_whose_argument_has_no_description_is_found_by_name():
    reply = Reply[Literal["b"]](content="b")
    assert type(thaw(freeze(reply))) is type(reply)


def test_an_older_record_of_a_generic_model_comes_back_as_its_origin():
    frozen = ["fields", {"content": "a"}, [__name__, "Reply[Literal['never made']]"], ["content"]]
    assert thaw(json.dumps(frozen).encode()) == Reply[Literal["a"]](content="a")


def test_an_older_record_of_a_message_is_found_by_its_id():
    message = HumanMessage("Hi", id="lc_d5a982b4-5277-455c-a3bc-c6974b2f4b3f")
    assert identity_of(message, [], {digest(message)}) == digest(message) != identity_of(message, [], ())
    assert identity_of({"id": message.id}, [], ()) == digest({"id": message.id})


def test_an_attrs_class_may_gain_a_field_that_has_a_default():
    assert thaw(freeze(values.Slotted(1, "told")).replace(b'"_secret"', b'"gone"'))._secret == "hush"


@pytest.mark.parametrize("tag", ["pandas.api.extensions.ExtensionDtype", "pandas.tseries.offsets.BaseOffset"])
def test_a_record_cannot_call_a_function_of_pandas(tag):
    with pytest.raises((TypeError, ValueError), match=r"issubclass|no attribute"):
        thaw(json.dumps([tag, ["read_pickle", "file", "infer", ["dict", [], "dict"]]]).encode())
