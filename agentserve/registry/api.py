"""What answers under `/agents`: a registry's catalogue and gateway, or else a server's own agents."""

from __future__ import annotations

from contextlib import AsyncExitStack, closing
from functools import partial

from agentserve.core.calls import Handler
from agentserve.descriptors.publisher import Publisher
from agentserve.registry.batches import Batches
from agentserve.registry.discovery import Discovery, OwnAgents
from agentserve.registry.invoking import Aim, aim_at_gateway, aim_at_skill
from agentserve.registry.routes import RegistryRoutes
from agentserve.transports.http.app import HttpApp


class RegistryApi:
    def __init__(
        self, app: HttpApp, publisher: Publisher, stored: Discovery | None, stack: AsyncExitStack
    ) -> None:
        agents = stored or stack.enter_context(closing(OwnAgents(publisher)))
        aim: Aim = aim_at_gateway if stored else partial(aim_at_skill, app.dispatcher.catalog)
        self.routes = RegistryRoutes(app, aim)
        self.handlers: dict[str, Handler] = {
            "list": agents.list_agents,
            "get": agents.get_agent,
            "search": agents.search_agents,
            "batch": Batches(app.dispatcher, aim).run,
        }
