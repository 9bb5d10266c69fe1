"""The settings of a registry, and of announcing a server to one."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import Field

from agentserve.server.settings.types import Count, Seconds, SettingsGroup, published_url


class RegistrySettings(SettingsGroup):
    admin_key: str | None = Field(
        None, repr=False, description="A bearer token that may see, change and call every entry."
    )
    embedding_model: str | None = Field(
        None, description="A model hub name, a local folder, or `off`. Default: a small English model."
    )
    gateway_credentials: Path | None = Field(
        None, description="A JSON file with the registry's own credentials for each origin."
    )
    list_broker: bool = Field(
        False, description="List the agents and devices at the broker of --mqtt, and call them for callers."
    )
    crawl_interval: Seconds = Field(5, description="Least seconds between two visits to a site.")
    crawl_timeout: Seconds = Field(30, description="Seconds that one visit to a site may take.")
    drop_after: Seconds = Field(86400, description="Seconds that an unreadable site keeps its entries.")
    max_entries: Count = Field(250_000, description="Agents and sites in the catalogue.")


class AnnouncementSettings(SettingsGroup):
    register: Annotated[str | None, published_url("https", "http")] = Field(
        None, description="Announce this server to the registry at this URL, and keep its entry alive."
    )
    register_token: str | None = Field(None, repr=False, description="The bearer token for --register.")
    register_ttl: Seconds = Field(60, description="Seconds that the entry outlives a dead server.")
