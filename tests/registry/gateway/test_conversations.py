"""The agent sees one caller, the gateway, whose own callers must not meet in a conversation."""

import json

import pytest

from tests.behaviour.test_conversations import ID, by_name, sample
from tests.support.fixtures.registry import ADMIN, BOB, READER, record
from tests.support.waiting import until


@pytest.fixture
def gateway(registry, serve, tmp_path):
    async def start(guarded=True, as_record=False):
        server = await serve(sample(), auth=by_name if guarded else None, no_grpc=True)
        url, logins = server.addresses.http, tmp_path / "logins.json"
        logins.write_text(json.dumps({url: {"api_key": "gateway"}} if guarded else {}))
        http = await registry(keys=guarded, ca=server.ca, gateway_credentials=logins)
        published = record(endpoint=f"{url}/sample/add") if as_record else {"url": url}
        invoke = (await http.post("/agents", json=published, headers=ADMIN)).headers["location"] + "/invoke"

        def call(skill, params, caller, named=None):
            query = {} if as_record else {"operation": skill}
            return http.post(
                invoke, params=query, json=params, headers=caller | ({ID: named} if named else {})
            )

        return http, call

    return start


@pytest.mark.parametrize("as_record", [False, True])
async def test_callers_who_use_one_id_share_nothing(gateway, as_record):
    _, call = await gateway(as_record=as_record)
    for chosen in ("c", None):
        named = (await call("add", {"item": "secret"}, READER, chosen)).headers[ID]
        assert named == (chosen or named)
        others = await call("add", {"item": "pen"}, BOB, named)
        assert (others.json(), others.headers[ID]) == (["pen"], named)
        again = await call("add", {"item": "more"}, READER, named)
        assert (again.json(), again.headers[ID]) == (["secret", "more"], named)


async def test_streams_repeats_and_open_questions(gateway):
    http, call = await gateway()
    streamed = await call("chat", {"message": "Hi"}, READER)
    named = streamed.headers[ID]
    assert json.loads(streamed.text.splitlines()[-1])["meta"] == {ID: named}
    keyed = [await call("add", {"item": "a"}, READER | {"idempotency-key": "k"}) for _ in range(2)]
    assert keyed[0].headers[ID] == keyed[1].headers[ID]
    assert ID not in (await call("ping", {}, READER, "long" * 99)).headers

    accepted = await call("refund", {"message": "Please"}, READER | {"prefer": "respond-async"}, named)
    assert (accepted.status_code, accepted.headers[ID]) == (202, named)

    async def asks():
        return (await http.get(accepted.headers["location"], headers=READER)).json()["question"]

    await until(asks)
    refused = await call("add", {"item": "a"}, READER, named)
    assert (refused.status_code, refused.json()["task"]) == (409, accepted.json()["id"])


async def test_an_anonymous_callers_id_must_still_be_long(gateway):
    _, call = await gateway(guarded=False)
    assert "at least 16" in (await call("add", {"item": "a"}, {}, "short")).json()["detail"]
    assert (await call("ping", {}, {}, "short")).json() == "pong"
    named = (await call("add", {"item": "a"}, {})).headers[ID]
    assert (await call("add", {"item": "b"}, {}, named)).json() == ["a", "b"]
