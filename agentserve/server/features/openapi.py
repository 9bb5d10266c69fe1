from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


def install(runtime: Runtime) -> None:
    pass
