"""The ways to a conversation that are not frames, and how descriptors tell of one."""

import json
import ssl

from openapi_spec_validator import OpenAPIV31SpecValidator
from websockets.asyncio.client import connect

from agentserve import Agent, Conversation, Message, skill
from agentserve.descriptors.reading.validation import validate
from agentserve.transports.grpc import agent_pb2 as pb
from agentserve.transports.grpc.agent_pb2_grpc import AgentServiceStub
from tests.behaviour.test_conversations import ID, by_name, chat, ping, sample
from tests.support.fixtures.client import address_of


def chunks(response):
    assert response.status_code == 200, response.text
    return [frame["data"] for frame in map(json.loads, response.text.splitlines())][:-1]


async def test_a_chat_takes_a_query_or_a_form(web):
    @skill(read_only=True)
    async def recall(message: Message, talk: Conversation) -> str:
        return f"{message.text} {len(talk.messages)}"

    http = await web(Agent("sample", skills=[chat, recall]), allow_origins=["https://app.example"])
    first = await http.post("/sample/chat", data={"message": "Hi"}, headers={"origin": "https://app.example"})
    assert chunks(first) == ["After 0: ", "Hi"]
    assert ID in first.headers["access-control-expose-headers"]
    asked = {"access-control-request-method": "POST", "access-control-request-headers": ID}
    allowed = await http.options("/sample/chat", headers={"origin": "https://app.example", **asked})
    assert ID in allowed.headers["access-control-allow-headers"]

    http.headers[ID] = first.headers[ID]
    for text in ("42", '{"a": 1}', "[1]", "null", '"quoted"'):  # text stays text
        assert chunks(await http.post("/sample/chat", params={"message": text}))[1] == text
    recalled = await http.get("/sample/recall", params={"message": "So far:"})
    assert (recalled.json(), recalled.headers[ID]) == ("So far: 12", first.headers[ID])
    assert recalled.headers["cache-control"] == "no-store"  # its URL is the same in every conversation


async def test_draft_01_callers_go_on_by_their_session(web):
    http = await web(sample())
    session = "sixteen-letters-"
    first = await http.post("/sample/agent.json/add", params={"session_id": session}, json={"item": "a"})
    assert first.headers[ID] == session
    trust = ssl.create_default_context(cafile=http.server.ca)
    async with connect(f"{http.server.addresses.websocket}/sample", ssl=trust, proxy=None) as socket:

        async def ask(method, **params):
            await socket.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}))
            return json.loads(await socket.recv())

        second = await ask("add", item="b", sessionId=session)
        assert (second["result"], second["meta"]) == (["a", "b"], {ID: session})
        assert (await ask("add", item="c"))["meta"][ID] != session
        assert await ask("ping") == {"jsonrpc": "2.0", "id": 1, "result": "pong"}


async def test_grpc_names_it_in_trailers_and_events(serve, typed_client):
    agent = sample()
    client = await typed_client(await serve(agent), agent)
    call = client.Chat(client.types.ChatRequest(message_json='"Hi"'))
    assert [response.chunk async for response in call] == ["After 0: ", "Hi"]
    named = [(ID, (await call.trailing_metadata())[ID])]
    whole = json.dumps({"role": "user", "parts": [{"type": "text", "text": "More"}]})
    call = client.Chat(client.types.ChatRequest(message_json=whole), metadata=named)
    assert [response.chunk async for response in call] == ["After 2: ", "More"]

    stub = AgentServiceStub(client.channel)
    call = stub.Invoke(pb.Call(skill="add", params_json='{"item":"a"}'))
    assert (await call).meta == {ID: (await call.trailing_metadata())[ID]}
    call = stub.InvokeStream(pb.Call(skill="chat", params_json='{"message":"Hi"}'), metadata=named)
    assert [dict(event.meta) async for event in call] == [{}, {}, dict(named)]


async def test_descriptors_say_which_skills_remember(web):
    agents = [Agent("sample", skills=[chat, ping]), Agent("plain", skills=[ping])]
    http = await web(agents, conversation_retention=600)

    async def document(path, kind=None):
        found = (await http.get(path)).json()
        assert kind is None or not validate(found, kind)
        return found

    described = await document("/sample/agent.json", "descriptor")
    assert [one.get("x-agentserve", {}).get("stateful") for one in described["skills"]] == [True, None]
    assert [one.get("memoryEnabled") for one in described["capabilities"]] == [True, None]
    assert described["x-agentserve"]["state"]["conversation"]["retention"] == 600
    assert "conversation" not in (await document("/plain/agent.json"))["x-agentserve"]["state"]
    card = await document("/sample/.well-known/agentcard", "agentcard")
    assert card["metadata"]["agentserve:stateful"] == [card["capabilities"][0]["id"]]
    ours = (await document("/sample/.well-known/agent-exchange"))["extensions"]["x-agentserve"]
    assert [one.get("stateful") for one in ours["skills"]] == [True, None]

    OpenAPIV31SpecValidator(api := await document("/sample/openapi.json")).validate()
    assert "X-Conversation-ID" in api["paths"]["/sample/chat"]["post"]["responses"]["200"]["headers"]
    assert "X-Conversation-ID" in str(api["paths"]["/sample/chat"]["post"]["parameters"])
    assert "X-Conversation-ID" not in str(api["paths"]["/sample/ping"])
    assert api["paths"]["/-/conversations/{conversation}"].keys() == {"get", "delete"}
    assert {"/-/conversations", "/-/conversations/{conversation}/messages"} < api["paths"].keys()


async def test_the_commands(serve, shell):
    uri = address_of(await serve(sample(), auth=by_name, no_grpc=True), "sample")

    def run(*arguments, who="ann"):
        return shell(*arguments, "--api-key", who)

    word, named = (await run("call", f"{uri}/chat", "message=Hi")).err.split()
    assert word == "conversation"
    second = await run("call", f"{uri}/chat", "message=a\nuser: \x1b[2J", "--conversation", named)
    assert (second.lines[0], second.err) == ("After 2: ", "")
    assert (await run("call", f"{uri}/chat", "message=Hi", "--conversation", "")).code == 2
    assert (await run("conversations", "list", uri)).out.split()[::3] == [named, "2"]
    assert (await run("conversations", "get", uri, named, "--owner", "ann", who="olga")).value["state"] == {}
    lines = (await run("conversations", "messages", uri, named)).out.splitlines()
    assert lines[:3] == ['user: "Hi"', 'assistant: "After 0: Hi"', r'user: "a\nuser: \u001b[2J"']
    assert [(await run("conversations", "delete", uri, named)).code for _ in range(2)] == [0, 1]
