"""What makes a server a registry: the stored catalogue, its crawler and its gateway."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.server.setting_types import Count, Seconds

if TYPE_CHECKING:
    from agentserve.registry.discovery import Discovery
    from agentserve.registry.invoking import Aim
    from agentserve.server.runtime import Runtime


class RegistrySettings(BaseModel):
    admin_key: str | None = Field(
        None, repr=False, description="A bearer token that may see, change and call every entry."
    )
    embedding_model: str | None = Field(
        None, description="A model hub name, a local folder, or `off`. Default: a small English model."
    )
    gateway_credentials: Path | None = Field(
        None, description="A JSON file with the registry's own credentials for each origin."
    )
    crawl_interval: Seconds = Field(5, description="Least seconds between two visits to a site.")
    crawl_timeout: Seconds = Field(30, description="Seconds that one visit to a site may take.")
    drop_after: Seconds = Field(86400, description="Seconds that an unreadable site keeps its entries.")
    max_entries: Count = Field(250_000, description="Agents and sites in the catalogue.")


def is_registry(runtime: Runtime) -> bool:
    return any("x-agentserve-registry" in agent.definition.extensions for agent in runtime.catalog)


def install(runtime: Runtime) -> tuple[Callable[[], Discovery], Callable[[], Aim]]:
    from agentserve.registry.invoking import aim_at_gateway
    from agentserve.server.registry_service import RegistryService

    service = RegistryService(runtime)
    # After the task store, which checks Redis, and before the listeners, which need the catalogue loaded.
    services = list(runtime.services.items())
    services.insert(list(runtime.services).index("tasks") + 1, ("catalogue", service))
    runtime.services = dict(services)
    return lambda: service.discovery, lambda: aim_at_gateway
