from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import BaseModel

if TYPE_CHECKING:
    from agentserve.server.runtime import Runtime


class A2aSettings(BaseModel):
    pass


def install(runtime: Runtime) -> None:
    pass
