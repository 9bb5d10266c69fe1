"""The audit log."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    settings = runtime.settings
    if settings.audit or settings.audit_dir:
        from agentserve.security.audit import AuditLog

        folder = (settings.audit_dir or runtime.state_dir / "audit").absolute()
        audit = runtime.services["audit"] = AuditLog(folder, settings.audit_days)
        runtime.dispatcher.observers.append(audit.observe)
