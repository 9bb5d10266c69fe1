"""Steps that took or returned the product's own classes are found and read again, wherever those classes move."""

import json

import pytest

from agentserve import Problem
from agentserve.client.errors import DependencyError
from agentserve.client.resolving.documents import read_descriptor
from agentserve.core.principals import Unrecognised
from agentserve.core.problems import MissingExtra
from agentserve.tasks.workflow import arguments
from agentserve.tasks.workflow.recording import exceptions, snapshots
from tests.stored.own_values import own_values
from tests.stored.samples import FOLDER

STORED = json.loads((FOLDER / "own-values.json").read_text())
RECORDS = {name: entry["record"].encode() for name, entry in STORED.items() if "record" in entry}


async def test_each_value_has_the_digest_that_the_release_gave_it():
    values = await own_values()
    assert {name: arguments.digest(values[name]) for name in STORED} == {
        name: entry["digest"] for name, entry in STORED.items()
    }


async def test_each_record_is_read_and_written_as_the_release_did():
    values = await own_values()
    for name, record in RECORDS.items():
        read = snapshots.thaw(record)
        assert (type(read), read) == (type(values[name]), values[name]), name
        assert snapshots.freeze(values[name]) == record, name


@pytest.mark.parametrize(
    ("error", "path"),
    [
        (Problem(404, "No tea."), ["agentserve", "Problem"]),
        (DependencyError("A cycle."), ["agentserve.client.errors", "DependencyError"]),
        (MissingExtra("MCP", "mcp", ImportError(name="mcp")), ["agentserve.core.extras", "MissingExtra"]),
        (Unrecognised("Not known."), ["agentserve.core.principals", "Unrecognised"]),
    ],
)
def test_an_error_is_recorded_under_the_path_that_it_had_in_the_release(error, path):
    record = exceptions.freeze(error)
    read = exceptions.thaw(record)
    assert (json.loads(record)["class"], type(read), str(read)) == (path, type(error), str(error))


def test_a_translated_descriptor_is_recorded_under_the_paths_that_it_had_in_the_release():
    card = {
        "name": "desk",
        "version": "1.0.0",
        "supportedInterfaces": [{"url": "https://127.0.0.1/a2a", "protocolBinding": "JSONRPC"}],
        "skills": [],
    }
    descriptor = read_descriptor(card, "The card")
    record = snapshots.freeze(descriptor)
    assert b'["agentserve.client.formats","Translated"]' in record
    assert b'["agentserve.descriptors.reading.profiles","Profile"]' in record
    assert b'["agentserve.descriptors.reading.profiles","Offer"]' in record
    assert snapshots.thaw(record).profile == descriptor.profile
