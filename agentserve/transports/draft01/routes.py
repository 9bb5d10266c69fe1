"""The paths that draft -01 callers ask for."""

from __future__ import annotations

from urllib.parse import unquote, urlsplit

from agentserve.core.calls import Call, Emit, Event
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.access import Public
from agentserve.core.operations import Operation, Route
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.descriptors.descriptor import MEDIA_TYPE, agent_uri, agent_url
from agentserve.descriptors.publisher import Document, Publisher
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.paths import agent_in, split_agent, split_skill
from agentserve.transports.http.requests import HttpRequest

ROOT_DESCRIPTOR = "/.well-known/agent.json"
_RELATION = "describedby"


def locate(catalog: Catalog, path: str, agent: str | None) -> tuple[str | None, str | None, str | None]:
    """The agent, version and skill in a capability's path, which may leave out the `agent` already chosen."""
    key, rest = split_agent(path)
    chosen = catalog.agents.get(agent) if agent else catalog.default_agent
    if chosen is not None and (key not in catalog.agents or (not rest and chosen.named(key))):
        try:
            return split_skill(f"{chosen.path}/{path.strip('/')}")
        except Problem:
            pass  # too long to leave the agent out, so it names one that is not here
    named, version, skill = split_skill(path)
    return named or agent, version, skill


def add_call_routes(app: HttpApp) -> None:
    """The reference client takes a descriptor's URL for the endpoint, and appends the URI's whole path."""
    catalog = app.dispatcher.catalog

    async def call(request: HttpRequest) -> None:
        names = request.scope["path_params"]
        agent = agent_in(names)
        path = names.get("path", "")
        first, _, rest = path.partition("/")
        if first == names.get("agent"):  # the name that its registry lists it by, which has no tenant
            path = f"tenants/{agent}/{rest}" if "tenant" in names else path
            await app.invoke(request, *split_skill(path), may_stream=True)
        else:
            await app.invoke(request, *locate(catalog, path, agent), may_stream=True)

    app.route(ROOT_DESCRIPTOR, call, ["POST"])
    for base in (ROOT_DESCRIPTOR, "/tenants/{tenant}/{agent}/agent.json", "/{agent}/agent.json"):
        app.route(base + "/{path:path}", call, ["GET", "POST"])


def webfinger(publisher: Publisher) -> Operation:
    """RFC 7033, for public agents: `acct:NAME@host`, or the agent's own URI."""

    async def finger(call: Call, emit: Emit) -> Event:
        query = call.query
        resources = [text for name, text in query if name == "resource"]
        try:
            (resource,) = map(urlsplit, resources)
        except ValueError:
            raise Problem.of("malformed", "Give one resource, such as ?resource=acct:NAME@HOST.") from None
        account = resource.scheme == "acct"
        key = resource.path.rpartition("@")[0] if account else split_agent(resource.path)[0]
        agent = publisher.catalog.agents.get(unquote(key or ""))
        if agent is None or agent.private:
            raise Problem.of("not-found", "No public agent answers to that resource.")
        addresses = publisher.site.seen_from(call.base_url)
        link = {"rel": _RELATION, "type": MEDIA_TYPE, "href": f"{agent_url(agent, addresses)}/agent.json"}
        relations = [text for name, text in query if name == "rel"] or [_RELATION]
        record = {"subject": agent_uri(agent, addresses), "links": [link] if _RELATION in relations else []}
        return Document.of(jsontext.dumps(record), "application/jrd+json").as_reply(call)

    routes = [Route("GET", "/.well-known/webfinger")]
    return Operation("webfinger", finger, access=Public(), routes=routes, read_only=True)
