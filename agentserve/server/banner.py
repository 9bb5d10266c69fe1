"""What `agentserve run` prints once it is ready."""

from __future__ import annotations

import json
import shlex
from typing import Any
from urllib.parse import quote, urlsplit

from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.values.encoder import to_json
from agentserve.security.hosts import authority, is_wildcard
from agentserve.server.runtime import Runtime

_SAMPLES: dict[str, Any] = {
    "string": "hello",
    "integer": 1,
    "number": 1,
    "boolean": True,
    "array": [],
    "object": {},
}
_MOST_SKILLS = 8


def banner(runtime: Runtime) -> str:
    bound = runtime.site.bound
    workers = f", with {runtime.settings.workers} workers" if runtime.shared else ""
    lines = [f"agentserve is ready{workers}", ""]
    for agent in runtime.catalog:
        skills = list(agent.skills)
        more = f" and {len(skills) - _MOST_SKILLS} more" if len(skills) > _MOST_SKILLS else ""
        lines.append(f"  {agent.key} {agent.definition.version}: {', '.join(skills[:_MOST_SKILLS])}{more}")
    listeners = {
        "HTTP": bound.http,
        "WebSocket": bound.websocket and f"{bound.websocket}/ws",
        "gRPC": bound.grpc,
        "MQTT": bound.mqtt,
        "Device": runtime.settings.device,
        "Matrix": bound.matrix,
        "Unix": bound.unix,
        "Console": runtime.settings.console and f"{runtime.site.seen_from().http}/console",
        "Public": runtime.site.public.http,
        "Store": runtime.settings.store and runtime.store.product,
    }
    lines += ["", *(f"  {name:<10} {address}" for name, address in listeners.items() if address)]
    notes, settings = [*runtime.notes], runtime.settings
    if settings.matrix and not (settings.matrix_rooms or settings.matrix_senders):  # it is for calls out
        notes.append("Matrix is not served. Name --matrix-rooms and --matrix-senders.")
    if notes:
        lines += ["", *(f"  {note}" for note in notes)]
    suggestion = _chat(runtime) or (_curl(runtime) if bound.http else _command(runtime))
    return "\n".join([*lines, "", "Try it:", f"  {suggestion}", ""])


def _chat(runtime: Runtime) -> str | None:
    """For a server whose skills that anyone may try are all chats, and that our client trusts as it is."""
    skills, tls = [*filter(_can_be_tried, runtime.catalog.skills())], runtime.tls
    if not (runtime.site.bound.http and skills and all(skill.signature.message_name for skill in skills)):
        return None
    if tls is not None and (tls.client_ca or not tls.development_ca):
        return None
    uri = f"agent+{_local_url(runtime)}{quote(f'{skills[0].agent.path}/{skills[0].id}')}"
    return shlex.join(["agentserve", "chat", uri, *(["--ca", str(tls.development_ca)] if tls else [])])


def _local_url(runtime: Runtime) -> str:
    base = urlsplit(runtime.site.bound.http or "")
    host = "127.0.0.1" if is_wildcard(base.hostname or "") else base.hostname or ""
    return f"{base.scheme}://{authority(host, base.port)}"


def _command(runtime: Runtime) -> str:
    """Without HTTP: the same call by our own command, or else a description."""
    bound, example = runtime.site.bound, _example(runtime)
    agent = example[0].agent if example else next(iter(runtime.catalog))
    if bound.unix and not agent.private:
        uri = f"agent+unix:/{quote(agent.path)}"
    elif address := bound.mqtt or bound.grpc:
        uri = f"agent+{address}{quote(agent.path)}"
    else:
        return "agentserve health"
    if example is None:
        return shlex.join(["agentserve", "describe", uri])
    skill, body = example
    params = (f"{name}:={json.dumps(value)}" for name, value in json.loads(body).items())
    return shlex.join(["agentserve", "call", f"{uri}/{quote(skill.id)}", *params])


def _curl(runtime: Runtime) -> str:
    """A call that needs no credentials and changes as little as possible, or else the registry."""
    url, words = _local_url(runtime), ["curl"]
    if (tls := runtime.tls) is not None:
        # A certificate of the operator's own is seldom issued for the address that we listen on.
        words += ["--cacert", str(tls.development_ca)] if tls.development_ca else ["--insecure"]
        if tls.client_ca:
            words += ["--cert", "YOUR-CLIENT-CERTIFICATE.pem"]
    if example := _example(runtime):
        skill, body = example
        return shlex.join([*words, url + quote(f"{skill.agent.path}/{skill.id}"), "-d", body])
    return shlex.join([*words, f"{url}/.well-known/agents.json"])


def _example(runtime: Runtime) -> tuple[CompiledSkill, str] | None:
    harmless = (skill for skill in runtime.catalog.skills() if _can_be_tried(skill))
    for skill in sorted(
        harmless, key=lambda skill: (not skill.read_only, skill.task, not skill.options.get("examples"))
    ):
        if (body := _sample(skill)) is not None:
            return skill, body
    return None


def _can_be_tried(skill: CompiledSkill) -> bool:
    if skill.retired or not skill.agent.is_latest:  # the path leads to the latest version
        return False
    return (skill.gate.open or skill.gate.public) and not skill.destructive and skill.signature.input is None


def _sample(skill: CompiledSkill) -> str | None:
    parameters = skill.signature.parameters
    properties = parameters.schema["properties"]
    required = parameters.schema.get("required", ())
    made_up = {name: _sample_value(name, properties.get(name, {})) for name in required}
    text = to_json(next(iter(skill.options.get("examples", ())), made_up))
    try:
        parameters.read(text, max_depth=32)
    except Exception:  # the user's own validators run here
        return None
    return json.dumps(json.loads(text))


def _sample_value(name: str, schema: dict[str, Any]) -> Any:
    if offered := schema.get("examples") or schema.get("enum"):
        return offered[0]
    return (
        "World"
        if name == "name" and schema.get("type") == "string"
        else _SAMPLES.get(str(schema.get("type")))
    )
