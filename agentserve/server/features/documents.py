"""The AgentCard and the AX document, and the way in which any feature publishes one of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import BaseModel

from agentserve.core.ports import Service
from agentserve.descriptors.publications import Publication, Publications
from agentserve.transports.http.requests import Request

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class DocumentSettings(BaseModel):
    pass


def publications(runtime: Runtime) -> Publications:
    """For any feature's `install`, whether it comes before this one or after."""
    if "documents" not in runtime.services:
        runtime.services["documents"] = _Documents(Publications(runtime.publisher))
    service = runtime.services["documents"]
    assert isinstance(service, _Documents)
    return service.publications


def publish(runtime: Runtime, publication: Publication) -> None:
    """Make a document an operation, give it its routes, and have `agentserve export` write it."""
    app = runtime.http
    runtime.dispatcher.operations[publication.op] = publications(runtime).add(publication)
    if publication.path is not None:
        app.agent_route(publication.path, publication.op)
    if publication.root_path is not None:

        async def at_root(request: Request) -> None:
            await app.operate(request, publication.op)

        app.route(publication.root_path, at_root)
        # First, or `/{agent}/agent.json` would take `.well-known` for an agent's name.
        app.router.routes.insert(0, app.router.routes.pop())


def install(runtime: Runtime) -> None:
    pass


class _Documents(Service):
    def __init__(self, publications: Publications) -> None:
        self.publications = publications
