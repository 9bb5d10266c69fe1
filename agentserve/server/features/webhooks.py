"""Webhooks for tasks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.security.files import write_private
from agentserve.server.setting_types import Count, Seconds, Several
from agentserve.server.webhook_network import WebhookNetwork

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class WebhookSettings(BaseModel):
    webhook_origins: Several = Field(
        (), description="Origins that callers may name for a task's webhook, or *. None: webhooks are off."
    )
    webhook_secret: Several = Field(
        (),
        repr=False,
        description="Signs webhooks (whsec_...); give two to rotate. Default: a generated one.",
    )
    webhook_attempts: Count = Field(20, description="Tries at delivering one event.")
    webhook_backoff: Seconds = Field(
        1, description="Seconds before the first retry; it doubles, up to an hour."
    )
    webhook_timeout: Seconds = Field(10, description="Seconds that a receiver has to reply.")


def install(runtime: Runtime) -> None:
    from agentserve.tasks.webhooks.origins import AllowedOrigins
    from agentserve.tasks.webhooks.retries import Retries
    from agentserve.tasks.webhooks.service import Webhooks, only_for_tasks

    def publish_secret(secret: str) -> None:
        path = runtime.state_dir / "webhook-secret"
        write_private(path, f"{secret}\n".encode())
        runtime.notes.append(f"Webhooks are signed with the secret in {path}")

    settings, engine = runtime.settings, runtime.tasks
    webhooks = runtime.services["webhooks"] = Webhooks(
        engine.ledger,
        WebhookNetwork(runtime.outgoing),
        origins=AllowedOrigins(settings.webhook_origins),
        secrets=settings.webhook_secret,
        publish_secret=publish_secret,
        retries=Retries(settings.webhook_attempts, settings.webhook_backoff),
        timeout=settings.webhook_timeout,
    )
    engine.preparers.append(webhooks.prepare)
    runtime.dispatcher.stages.append(only_for_tasks)
