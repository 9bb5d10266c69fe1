"""Rate limits and quotas. Where none is set, nothing is imported, opened or added to a call's path."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from agentserve.server.rate_limit_service import RateLimitService
from agentserve.server.setting_types import Several

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class RateLimitSettings(BaseModel):
    rate_limit: str | None = Field(
        None, description="Calls for each caller, such as '100/minute' or '10/second; 5000/minute shared'."
    )
    discovery_rate_limit: str | None = Field(
        None, description="Requests for documents, counted apart from calls. Default: as --rate-limit."
    )
    login_rate_limit: str | None = Field(
        None, description="Failed logins for each address. Default: as --rate-limit."
    )
    operation_rate_limit: Several = Field((), description="A limit for one operation: task.list=10/minute.")


def limit_operation(runtime: Runtime, op: str, default: str) -> None:
    """From a later feature's `install`: give an operation a limit that --operation-rate-limit replaces.

    It is read, and the counters are opened, on first use, so that it costs start-up nothing.
    """
    service = runtime.services["rate_limits"]
    assert isinstance(service, RateLimitService)
    service.defaults[op] = default


def install(runtime: Runtime) -> None:
    runtime.services["rate_limits"] = RateLimitService(runtime)
