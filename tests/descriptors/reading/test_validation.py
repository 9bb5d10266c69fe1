import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentserve import Agent, Problem, skill
from agentserve.descriptors.reading.profiles import read_profile
from agentserve.descriptors.reading.recognition import recognise
from agentserve.descriptors.reading.validation import validate
from tests.support.documents import (
    A2A,
    AX,
    CARD,
    DESCRIPTOR,
    FIRST_DRAFT,
    MISSING,
    OLDER_A2A,
    RECORD,
    REGISTRY,
    ULID,
    changed,
    command,
)

OPENAPI = {
    "openapi": "3.1.0",
    "info": {"title": "Tides", "version": "1"},
    "paths": {
        "/tide": {
            "get": {
                "parameters": [{"name": "place", "in": "query"}],
                "responses": {"2XX": {"$ref": "#/components/responses/Tide"}},
            }
        }
    },
    "components": {
        "responses": {"Tide": {"description": "The level."}},
        "schemas": {"Level": {"type": "object", "default": {"$ref": "#/just/data"}}},
    },
}
EVERY_FORMAT = [
    ("agentcard", CARD),
    ("ax", AX),
    ("descriptor", DESCRIPTOR),
    ("descriptor-01", FIRST_DRAFT),
    ("a2a", A2A),
    ("a2a", OLDER_A2A),
    ("registry", REGISTRY),
    ("record", RECORD),
]


@pytest.mark.parametrize(("kind", "document"), EVERY_FORMAT)
def test_each_format_is_recognised_and_valid(kind, document):
    assert (recognise(document), validate(document)) == (kind, [])


@pytest.mark.parametrize(
    ("rule", "pointer", "value"),
    [
        (1, "/agent_id", ULID[:-1]),
        (1, "/agent_id", ULID[:-1] + "U"),
        (1, "/agent_id", ULID.lower()),
        (1, "/agent_id", ULID + "\n"),
        (1, "/agent_id", MISSING),
        (2, "/version", "1.0"),
        (2, "/version", "01.0.0"),
        (2, "/version", "1.0.1\u0663"),
        (2, "/version", 1.0),
        (3, "/capabilities", []),
        (3, "/capabilities", MISSING),
        (4, "/capabilities/1/id", "getWeather"),
        (4, "/capabilities/0/id", "_hidden"),
        (4, "/capabilities/0/id", MISSING),
        (5, "/endpoint/protocol", "wss"),
        (6, "/endpoint/url", "example.com/tides"),
        (6, "/endpoint/url", "https://example.com/high tide"),
        (6, "/endpoint/url", "https://example.com/%zz"),
        (6, "/endpoint/url", "https://example.com/\n"),
        (7, "/pricing/base_cost_joules", 2.853e-21),
        (7, "/pricing/base_cost_joules", -1),
        (7, "/pricing/base_cost_joules", False),
        (8, "/pricing/per_token_joules", -1e-30),
        (9, "/metadata/pacr:trust_tier", "gold"),
        (9, "/metadata/pacr:trust_tier", None),
    ],
)
def test_each_agentcard_rule_has_a_failing_case(rule, pointer, value):
    faults = validate(changed(CARD, {pointer: value}))
    assert [(fault.pointer, fault.rule) for fault in faults] == [(pointer, rule)]


@pytest.mark.parametrize(
    ("parent", "known"),
    [
        ("", "name"),
        ("/capabilities/0", "tags"),
        ("/endpoint", "auth"),
        ("/endpoint/auth", "scheme"),
        ("/pricing", "per_token_joules"),
        ("/metadata", "pacr:substrate_scope"),
        ("/goal_subscriptions/0", "priority"),
    ],
)
def test_rule_ten_what_fails_in_a_known_member_passes_in_an_unknown_one(parent, known):
    assert validate(changed(CARD, {f"{parent}/{known}s": [-1]})) == []
    assert validate(changed(CARD, {f"{parent}/{known}": [-1]}))[0].pointer.startswith(f"{parent}/{known}")


@pytest.mark.parametrize("name", ["record_type", "skills", "transport", "agents", "protocolVersion", "agent"])
def test_an_unknown_member_does_not_make_a_card_another_format(name):
    assert validate(CARD | {name: {}}) == []


@pytest.mark.parametrize("cost", [0, 0.0, 2.854e-21, 2.86e-21, 10**30])
def test_the_energy_floor_is_the_drafts_own_figure(cost):
    assert validate(changed(CARD, {"/pricing/base_cost_joules": cost})) == []


def test_the_embedded_string_form():
    assert validate(json.dumps(CARD)) == []
    assert read_profile(json.dumps(CARD)) == read_profile(CARD)
    assert validate(json.dumps(CARD | {"version": "x"}))[0].pointer == "/version"
    assert "embedded document is not valid JSON" in validate('{"agent_id": ')[0].detail


@pytest.mark.parametrize(
    ("document", "damage"),
    [
        (
            CARD,
            {
                "/name": "é" * 129,
                "/capabilities/0/input_schema/properties/place/type": "text",
                "/endpoint/url": "http://example.com/tides",
                "/endpoint/auth/scheme": "basic",
                "/pricing/per_token_joules": float("nan"),
                "/goal_subscriptions/0/goal_id": MISSING,
                "/goal_subscriptions/0/priority": 1.5,
            },
        ),
        (
            AX,
            {
                "/record_type": "ax",
                "/version": MISSING,
                "/agent/name": "",
                "/agent/description": MISSING,
                "/endpoints/0/protocol": MISSING,
                "/endpoints/0/auth": "OIDC",
                "/endpoints/1/url": MISSING,
                "/extensions/harbour": {},
            },
        ),
        (CARD, {"/name": "", "/endpoint/protocol": MISSING, "/endpoint/url": MISSING}),
        (CARD, {"/name": MISSING, "/version": MISSING, "/endpoint": MISSING}),
        (AX, {"/record_type": MISSING, "/endpoints": MISSING}),
        (
            DESCRIPTOR,
            {
                "/version": "2.3",
                "/conformanceLevel": 4,
                "/transport": {"smtp": "mailto:tides@example.com"},
                "/provider/organization": MISSING,
                "/skills/0/name": MISSING,
                "/skills/0/input/required": "place",
                "/skills/0/depends/0/uri": "https://example.com/moon",
            },
        ),
        (FIRST_DRAFT, {"/name": MISSING, "/version": 2.3, "/capabilities/0/responseLatency": "instant"}),
        (A2A, {"/defaultInputModes": MISSING, "/skills/0/tags": MISSING, "/supportedInterfaces": MISSING}),
        (
            OPENAPI,
            {
                "/openapi": "3.0.3",
                "/info/version": MISSING,
                "/paths/~1tide/get/parameters/0/in": "body",
                "/paths/~1tide/get/responses/2XX/$ref": "#/components/responses/Ebb",
                "/components/responses/Tide/description": MISSING,
                "/components/schemas/Level/type": "float",
            },
        ),
        ({"keys": [{"kty": "EC"}, {"kty": "EC"}]}, {"/keys/0/kty": MISSING, "/keys/1/d": "AA"}),
        ({"protected": "e30", "signature": "AA"}, {"/protected": "{}", "/signature": MISSING}),
        ({"resource": "https://example.com"}, {"/resource": "tides", "/scopes_supported": "read"}),
        (REGISTRY, {"/agents/a~1b": 7, "/agents/tides": "https://example.com/high tide"}),
    ],
)
def test_every_fault_is_reported_with_its_pointer(document, damage):
    assert sorted(fault.pointer for fault in validate(changed(document, damage))) == sorted(damage)


def test_a_skill_id_may_not_repeat():
    (fault,) = validate(DESCRIPTOR | {"skills": DESCRIPTOR["skills"] * 2})
    assert str(fault) == "/skills/1/id: Entry 0 has the same id."


def pointers(value, at=""):
    steps = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for step, inner in steps for found in (f"{at}/{step}", *pointers(inner, f"{at}/{step}"))]


@settings(max_examples=200)
@given(st.data())
def test_no_damage_breaks_the_validator_or_the_reader(data):
    kind, document = data.draw(st.sampled_from(EVERY_FORMAT))
    junk = [
        MISSING,
        None,
        True,
        -1,
        "",
        "http://[",
        "\ud800",
        [],
        [None],
        {},
        {"$schema": "//["},
        [{"id": []}],
    ]
    damaged = changed(
        document, {data.draw(st.sampled_from(pointers(document))): data.draw(st.sampled_from(junk))}
    )
    faults = validate(damaged, kind)
    try:
        assert all(
            isinstance(entry["id"], str) for entry in read_profile(damaged, "https://example.com/").skills
        )
    except Problem:
        assert faults


def with_crlf(text):
    return text.replace("\n", "\r\n")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + with_crlf(text).encode(),
        lambda text: with_crlf(text).encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: json.dumps(with_crlf(text)).encode("utf-8-sig"),
    ],
)
async def test_documents_as_people_save_them_validate_alike(save, tmp_path):
    for document, status in [(CARD, 0), (CARD | {"version": "é"}, 1)]:
        text = json.dumps(document, indent=2, ensure_ascii=False)
        (tmp_path / "plain").write_bytes(text.encode())
        (tmp_path / "saved").write_bytes(save(text))
        for name in ("describe", "validate"):
            plain, saved = [await command(name, tmp_path / file) for file in ("plain", "saved")]
            assert saved.stdout == plain.stdout != ""
        assert saved.exit_code == status


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(CARD, ensure_ascii=False).encode("cp1252"), "not valid UTF-8 (line 1)"),
        (b'{"name": "a",\n}', "a comma comes before a closing bracket"),
        (b'{\n// ours\n"name": "a"}', "JSON has no comments (line 2, column 1)"),
        ("{“name”: 1}".encode(), "typographic quotes"),
        (b'{"name": "a', "ends too early"),
        (b'{"name" 1}', "expecting ':' delimiter"),
        (b" \r\n", "is empty"),
        (b"<!doctype html>", "a web page"),
        (b"[" * 500 + b"]" * 500, "nested more than"),
        (b"1" * 5000, "too long"),
        (b'{"asyncapi": "3.0.0"}', "It is none of these"),
        (b'// Tides.\nsyntax = "proto3";\r\n', "Check it with protoc"),
        (b'{"agents": {"a": "/a", "a": "/b"}}', "/agents/a: It is given twice"),
        (json.dumps(CARD).replace("2.854e-21", "1e-999").encode(), "(rule 7)"),
        (json.dumps({"agents": {"\x1b[2J": 1}}).encode(), "/agents/\\x1b[2J: It must be"),
    ],
    ids=range(15),
)
async def test_a_file_that_cannot_be_used_gets_its_cause(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    result = await command("validate", tmp_path / "file")
    assert result.exit_code == 1 and cause in result.stdout


async def test_the_command_for_scripts(tmp_path):
    (file := tmp_path / "card.json").write_text(json.dumps(CARD | {"capabilities": []}))
    result = await command("validate", file, "--json")
    fault = {
        "pointer": "/capabilities",
        "detail": "It must be a list with at least one entry, not [].",
        "rule": 3,
    }
    assert json.loads(result.stdout) == {
        "format": "agentcard",
        "valid": False,
        "signed": False,
        "errors": [fault],
    }
    assert "/record_type: It is required" in (await command("validate", file, "--format", "ax")).stdout
    for mistake in [[tmp_path / "absent"], [tmp_path], ["agent://example.com/a"], [file, "--require-signed"]]:
        assert (await command("validate", *mistake)).exit_code == 2


@skill
def getWeather(place: str) -> str:
    return place


async def test_all_that_our_server_publishes_is_valid(serve):
    server = await serve([Agent("météo", skills=[getWeather]), Agent("other", skills=[getWeather])])
    for path, verdict in {
        "/.well-known/agents.json": "agents.json registry.",
        "/.well-known/agent-exchange": "AX document, signed.",
        "/météo/agent.json": "agent:// descriptor (draft -03), signed.",
        "/météo/.well-known/agentcard": "AgentCard.",
        "/météo/openapi.json": "OpenAPI 3.1 document.",
        "/météo/-/agent.jws": "detached signature (JWS).",
        "/.well-known/jwks.json": "JSON Web Key Set.",
        "/météo/.well-known/agent-exchange": "AX document, signed.",
    }.items():
        result = await command("validate", server.addresses.http + path)
        assert (result.exit_code, result.stdout) == (0, f"A valid {verdict}\n")
    for path in ("/other/.well-known/agentcard", "/other/openapi.json"):
        assert (
            "not signed"
            in (await command("validate", server.addresses.http + path, "--require-signed")).stdout
        )
    pinned = await command(
        "validate", server.addresses.http + "/.well-known/agent-exchange", "--trusted-keys", "A" * 43
    )
    assert pinned.exit_code == 1 and "/security/signature: The signing key" in pinned.stdout
    absent = await command("validate", server.addresses.http + "/nobody/agent.json")
    assert absent.exit_code == 3 and "There is no agent 'nobody'" in absent.stderr
    site = await command("validate", server.addresses.http + "/nobody")
    assert site.exit_code == 3 and f"such as {server.addresses.http}/.well-known/agents.json" in site.stderr
