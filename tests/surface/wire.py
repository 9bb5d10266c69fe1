"""Routes, frames and problems as running servers give them, the proto file, and the names on brokers."""

import ast
import asyncio
import json
import random
import re
import tempfile
from collections.abc import AsyncIterator

import httpx2
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from websockets.asyncio.client import connect

from agentserve import JWT, Agent, Context, Conversation, Message, Problem, ResolutionError, Server
from agentserve.bridges.mcp.asking.questions import DECLINED
from agentserve.core.frames import connection
from agentserve.core.frames.encoding import encode_event
from agentserve.core.problems import STATUSES
from agentserve.registry.agent import agents as registry_agents
from agentserve.security import audit
from agentserve.transports.grpc import agent_pb2
from agentserve.transports.matrix import events
from agentserve.transports.mqtt import topics
from tests.surface import source
from tests.surface.snapshot import REQUIRED

SETTINGS = {"port": 0, "no_tls": True, "grpc_port": 0, "no_unix": True, "mqtt": "off", "grace": 0}
# The bridges and the root descriptor's route run these for themselves. No caller sends them.
INTERNAL_OPS = re.compile(r"(task\.a2a|task\.chat|conversation\.chat|mcp|openai)\..*|describe-default")
# These are told apart behind a pattern or ahead of the router, so each is tried.
CALLS = [
    ("GET", "/", None),
    *(
        (method, path, None)
        for method in ("GET", "POST")
        for path in ("/agent", "/agent/skill", "/agent/v1/skill")
    ),
    ("POST", "/tenants/tenant/agent/skill", None),
    ("GET", "/agents", None),
    ("GET", "/agents/public", None),
    ("GET", "/agents/agent", None),
    ("POST", "/agents/search", {"query": "work"}),
    ("POST", "/agents/agent/invoke", {}),
    ("GET", "/a2a/agent/.well-known/agent-card.json", None),
]
_METAS = {"meta": "meta", "reply_meta": "reply meta"}
SOCKETS = ["/ws", "/agent", "/agent/skill"]


def sample_agents():
    agent = Agent("agent", version="1.0.0", default=True)

    @agent.skill(read_only=True, default=True)
    async def skill() -> int:
        return 1

    @agent.skill
    async def talk(ctx: Context) -> AsyncIterator[str]:
        await ctx.progress(1, 2, "begun")
        await ctx.confidence(0.5)
        yield await ctx.ask("What?")

    @agent.skill
    async def count(items: AsyncIterator[int]) -> int:
        return len([item async for item in items])

    @agent.skill(resume=True, task=True)
    async def overflow() -> AsyncIterator[str]:
        yield str(random.random())  # so that a rerun differs
        yield "x" * 4096
        await asyncio.Future()

    @agent.skill
    async def silent() -> AsyncIterator[str]:
        await asyncio.Future()
        yield ""

    @agent.skill(auth=JWT(issuer="https://issuer.example", audience="agent", jwks={"keys": [_KEY]}))
    async def guarded() -> None: ...

    @agent.skill(task=True, schedulable=True)
    async def chat(message: Message, talk: Conversation) -> str:
        return ""

    tenants = Agent("agent", tenant="tenant")
    tenants.skill(skill, public=True)
    return [agent, tenants]


_KEY = {"kty": "OKP", "crv": "Ed25519", "x": "11qYAYKxCrfVS_7TyWQHOg7hcvPapiMlrwIaaPcHURo"}  # RFC 8037's


def served():
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(asyncio.wait_for(_served(folder), 60)).items()


async def _served(folder):
    facts = {f"op {op}": "op" for op in ("call", *connection.FOLLOW_UPS)}
    agents = sample_agents()
    settings = SETTINGS | {"state_dir": f"{folder}/agents", "max_task_log": 2048, "heartbeat": 0.05}
    features = dict.fromkeys(["mcp", "a2a", "openai", "ag_ui", "vercel", "console"], True)
    async with Server(agents, **features, **settings) as server:
        facts |= await _routes(server, CALLS)
        for path in SOCKETS:
            async with connect(server.addresses.websocket + path, proxy=None) as socket:
                await socket.send('{"id": 1}')
                facts[f"route WebSocket {path}"] = json.loads(await socket.recv())["event"]
        frames, task = await _frames(server)
    async with Server(agents, **settings) as server, _Line(server) as line:
        await line.until("restarted", id=1, op="task.watch", task=task)
    for frame in (*frames, *line.heard):
        facts |= _event(frame)
    settings |= {"state_dir": f"{folder}/registry", "admin_key": "key", "embedding_model": "off"}
    async with Server(registry_agents, allow_networks="127.0.0.0/8", **settings) as server:
        entry = {"id": "entry", "name": "Entry", "description": "Works.", "endpoint": server.addresses.http}
        writes = [
            ("POST", "/agents", entry),
            ("PUT", "/agents/entry", entry),
            ("PATCH", "/agents/entry", {"name": "Other"}),
            ("DELETE", "/agents/entry", None),
        ]
        return facts | await _routes(server, writes, {"authorization": "Bearer key"})


async def _routes(server, requests, headers=None):
    runtime = server.runtime
    facts = {}
    for operation in runtime.dispatcher.operations.values():
        if not INTERNAL_OPS.fullmatch(operation.name):
            facts |= _operation(operation)
    for route in (route for router in runtime.http._routers.values() for route in router.routes):
        path = re.sub(r"\{\w+(:path)?\}", lambda match: "**" if match[1] else "*", route.path)
        facts |= {f"route {method} {path}": "pattern" for method in route.methods}
    async with httpx2.AsyncClient(base_url=server.addresses.http, headers=headers, trust_env=False) as http:
        for method, path, body in requests:
            answer = await http.request(method, path, json=body)
            facts[f"route {method} {path} (tried)"] = str(answer.status_code)
    return facts


def _operation(operation):
    yield (label := f"op {operation.name}"), "op"
    for name, field in operation.operands.model_fields.items() if operation.operands else ():
        yield f"{label} > {field.alias or name}", "operand" + (REQUIRED if field.is_required() else "")
    if isinstance(operation.returns, type):
        yield from ((f"{label} > reply.{name}", "member") for name in operation.returns.model_fields)


async def _frames(server):
    """Makes the server send each kind of event but `restarted`, and leaves a task for a restart to cut off."""
    async with _Line(server) as line:
        asked = await line.until("ask", id=1, skill="talk")
        await line.until("rejected", id=1, skill="talk")
        await line.until("result", id=1, op="answer", question=asked["data"]["id"], data="this")
        await line.until("error", id=2, skill="unknown")
        await line.until("opened", id=3, skill="count", meta={"window": "1"})
        await line.until("credit", id=3, op="input", data=1)
        task = (await line.until("accepted", id=4, skill="overflow"))["data"]["id"]
        await line.until("truncated", id=5, op="task.watch", task=task)
        await line.until("error", id=6, skill="skill", params={"unknown": 1})
        asking = (await line.until("accepted", id=7, skill="talk", meta={"prefer": "respond-async"}))["data"]
        asked = await line.until("ask", id=8, op="task.watch", task=asking["id"])
        async with httpx2.AsyncClient(base_url=server.addresses.http, trust_env=False) as http:
            answer = {"question": asked["data"]["id"], "data": "this"}
            (await http.post(f"/tasks/{asking['id']}/answer", json=answer)).raise_for_status()
        await line.until("answered", id=9, op="task.watch", task=asking["id"])
    async with (
        httpx2.AsyncClient(trust_env=False) as http,
        http.stream("POST", f"{server.addresses.http}/agent/silent") as stream,
    ):
        async for text in stream.aiter_lines():
            return [*line.heard, json.loads(text)], task


class _Line:
    """The frame handler as a broker's listener drives it, since only there is every event sent."""

    def __init__(self, server):
        self.heard = []
        self._unread = asyncio.Queue()
        self._connection = connection.Connection(server.runtime.dispatcher, self._hear, "mqtt", brokered=True)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self._connection.abandon()
        await self._connection.wait_idle()

    async def until(self, kind, **frame):
        await self._connection.receive(frame)
        try:
            async with asyncio.timeout(20):
                while True:
                    self.heard.append(heard := await self._unread.get())
                    if heard["event"] == kind:
                        return heard
        except TimeoutError:
            raise AssertionError(
                f"event {kind} no longer follows {frame}. These came: {self.heard}"
            ) from None

    async def _hear(self, call_id, event):
        self._unread.put_nowait(json.loads(encode_event(call_id, event)))


def _event(frame):
    label, data = f"event {frame['event']}", frame.get("data")
    members = [name for name in frame if name not in ("event", "seq")]
    members += [f"data.{name}" for name in data] if isinstance(data, dict) else []
    members += [f"errors.{name}" for fault in frame.get("errors", ()) for name in fault]
    numbered = {"event of a task > seq": "member"} if "seq" in frame else {}
    return {label: "event"} | {f"{label} > {member}": "member" for member in members} | numbered


def problems():
    yield from (
        (f"problem {status} {code}", "code") for status, row in STATUSES.items() for code in row.codes
    )
    for status in range(400, 600):
        if (code := Problem(status).code) != "error":
            yield f"problem {status} {code}", "code"
            yield f"problem {status} by default", code
    for error in (ResolutionError, *ResolutionError.__subclasses__()):
        yield f"problem {error.STATUS} {error.CODE}", "code"
    yield f"problem 409 {DECLINED}", "code"
    yield "problem type", Problem(404).type
    for call in (node for node in source.nodes() if isinstance(node, ast.Call) and node.args):
        status = call.args[0].value if isinstance(call.args[0], ast.Constant) else "any"
        for given in (keyword.value for keyword in call.keywords if keyword.arg == "code"):
            for code in (given.body, given.orelse) if isinstance(given, ast.IfExp) else (given,):
                if isinstance(code, ast.Constant):
                    yield f"problem {status} {code.value}", "code"


def proto():
    file = FileDescriptorProto.FromString(agent_pb2.DESCRIPTOR.serialized_pb)
    for message in file.message_type:
        yield from _message(f"proto {file.package}", message)
    for service in file.service:
        for method in service.method:
            given = "stream " * method.client_streaming + method.input_type
            returned = "stream " * method.server_streaming + method.output_type
            yield f"proto {file.package}.{service.name} > {method.name}", f"({given}) returns ({returned})"


def _message(scope, message):
    yield (label := f"{scope}.{message.name}"), "message"
    for field in message.field:
        kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        repeated = "repeated " * (field.label == field.LABEL_REPEATED)
        oneof = f" in {message.oneof_decl[field.oneof_index].name}" if field.HasField("oneof_index") else ""
        yield f"{label} > {field.name}", f"{field.number}, {repeated}{kind}{oneof}"
    for nested in message.nested_type:
        yield from _message(label, nested)


def channels():
    for topic in (topics.invoke("*"), topics.descriptor("*"), topics.follow_ups("*"), topics.presence("*")):
        yield f"mqtt {topic}", "topic"
    for topic in (topics.at("NAME", "*"), topics.everyone("*"), topics.device("NAME"), topics.claim("NAME")):
        yield f"mqtt {topic}", "topic"
    yield f"mqtt {topics.EVENT_NUMBER}", "user property"
    for kind in (events.REQUEST, events.REPLY, events.CLAIM):
        yield f"matrix {kind}", "event type"


def telemetry():
    """The names of metrics, as the source spells them, and the members of a line of the audit log."""
    for module, node in source.nodes_by_module():
        if module.startswith("agentserve.server.") and isinstance(node, ast.Constant):
            if re.fullmatch(r"agentserve_[a-z_]+", str(node.value)) and node.value != "agentserve_call":
                yield f"metric {node.value}", "name"
        elif module == audit.__name__ and getattr(node, "name", None) == audit.record_of.__name__:
            record = next(inner for inner in ast.walk(node) if isinstance(inner, ast.Dict))
            yield from ((f"audit {name}", "member") for name in source.values(module, record))


def meta_keys():
    """The keys that the product looks for in a call's meta, and those that it puts in a reply's."""
    for module, node in source.nodes_by_module():
        for mapping, keys in _uses_of_keys(node):
            if kind := _METAS.get(getattr(mapping, "attr", None) or getattr(mapping, "id", None)):
                found = (key for key in source.values(module, keys) if re.fullmatch("[a-z0-9-]+", str(key)))
                yield from ((f"{kind} {key}", "key") for key in found)


def _uses_of_keys(node):
    match node:
        case (
            ast.Subscript(mapping, keys)
            | ast.Compare(keys, [ast.In() | ast.NotIn()], [mapping])
            | ast.Call(ast.Attribute(mapping, "get" | "pop" | "setdefault"), [keys, *_])
            | ast.Assign([mapping], ast.Dict() as keys)
        ):
            yield mapping, keys
        case ast.For(name, keys) | ast.DictComp(generators=[ast.comprehension(name, keys)]):
            for mapping, key in (
                use for inner in ast.walk(node) if inner is not node for use in _uses_of_keys(inner)
            ):
                if ast.unparse(key) == ast.unparse(name):
                    yield mapping, keys
