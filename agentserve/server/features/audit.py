"""The audit log."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class AuditSettings(BaseModel):
    audit: bool = Field(False, description="Keep an audit log in the state folder.")
    audit_dir: Path | None = Field(None, description="Keep an audit log in this folder.")
    audit_days: int = Field(30, gt=0, le=36500, description="Days for which audit records are kept.")


def install(runtime: Runtime) -> None:
    settings = runtime.settings
    if settings.audit or settings.audit_dir:
        from agentserve.security.audit import AuditLog

        folder = (settings.audit_dir or runtime.state_dir / "audit").absolute()
        audit = runtime.services["audit"] = AuditLog(folder, settings.audit_days)
        runtime.dispatcher.observers.append(audit.observe)
