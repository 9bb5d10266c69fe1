"""Keys, certificates and JSON files that a release wrote go on working."""

import fcntl
import json
import shutil

import pytest

from agentserve import APIKeys, SetupError
from agentserve.client.resolving.consent import Grant, Grants
from agentserve.client.resolving.local import running_servers
from agentserve.security.auth.api_keys import file_content, read_entries
from agentserve.storage.files import runtime_folder
from tests.stored.sample import sample_agent
from tests.stored.samples import FACTS, FOLDER
from tests.support.fixtures.registry import ANN, bearer
from tests.support.waiting import until


def with_format(name, number, folder):
    path = folder / name
    path.write_text(json.dumps(json.loads((FOLDER / name).read_text(encoding="utf-8")) | {"format": number}))
    return path


async def test_a_state_folder_keeps_its_authority_its_keys_and_its_audit_members(web, tmp_path):
    for file in FOLDER.glob("*.pem"):
        shutil.copy(file, tmp_path)
    agent = sample_agent([], auth=APIKeys(FOLDER / "api-keys.json"))
    http = await web(agent, state_dir=tmp_path, audit=True, no_grpc=True, no_unix=True)
    assert (await http.post("/desk/order", json={"item": "tea"}, headers=ANN)).status_code == 200
    assert (tmp_path / "ca.pem").read_bytes() == (FOLDER / "ca.pem").read_bytes()

    [line] = await until(lambda: "".join(f.read_text() for f in tmp_path.glob("audit/*")).splitlines())
    stored, written = json.loads((FOLDER / "audit.jsonl").read_text()), json.loads(line)
    varying = {name: written[name] for name in ("time", "request", "ms")}
    assert (stored | varying).items() <= written.items()

    published = (await http.get("/.well-known/jwks.json")).json()["keys"]
    assert {key["kid"] for key in published} == set(FACTS["key_ids"])
    assert FACTS["key_ids"][0] in (await http.get("/desk/agent.json")).headers["signature-input"]
    for key, status in (("bob-key", 403), ("cy-key", 401)):
        assert (await http.post("/desk/review", headers=bearer(key))).status_code == status


def test_an_api_key_file_loses_nothing_when_it_is_written_again():
    stored = json.loads((FOLDER / "api-keys.json").read_bytes())
    assert json.loads(file_content(read_entries(FOLDER / "api-keys.json")))["keys"] == stored["keys"]


def test_a_consent_file_opens_whole():
    assert Grants(FOLDER / "consent.json").all() == [
        Grant("https://app.example.com", "desk", "order"),
        Grant("editor", "desk", "*"),
    ]


@pytest.mark.parametrize(
    ("number", "message"), [(99, "has format 99.*left untouched"), ("1", "whole number"), (0, "whole number")]
)
def test_a_json_file_of_another_format_is_refused_untouched(tmp_path, number, message):
    keys, consent = (with_format(name, number, tmp_path) for name in ("api-keys.json", "consent.json"))
    before = consent.read_bytes()
    with pytest.raises(SetupError, match=message):
        APIKeys(keys)
    with pytest.raises(SetupError, match=message):
        Grants(consent).add(Grant("editor", "desk", "spell"))
    assert consent.read_bytes() == before


@pytest.mark.parametrize("number", [1, 99])
def test_a_running_servers_note_is_read_or_passed_over(number, caplog):
    path = with_format("server-note.json", number, runtime_folder())
    note = json.loads(path.read_text())
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        found = [(server.addresses, server.agents, server.pid) for server in running_servers()]
    assert found == ([(note["addresses"], note["agents"], note["pid"])] if number == 1 else [])
    assert (path.exists(), "has format 99" in caplog.text) == (True, number == 99)
