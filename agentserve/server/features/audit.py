"""The audit log."""

from __future__ import annotations

from agentserve.security.audit import AuditLog
from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    settings = runtime.settings
    folder = (settings.audit_dir or runtime.state_dir / "audit").absolute()
    audit = runtime.services["audit"] = AuditLog(folder, settings.audit_days)
    runtime.dispatcher.observers.append(audit.observe)
