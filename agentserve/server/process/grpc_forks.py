"""gRPC's own fork handlers, which beside a gRPC server print warnings and often abort the child."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from agentserve.server.settings.environment import read_environment

_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"
_TRUE = ("1", "on", "t", "true", "y", "yes")  # as Pydantic reads a flag

_overridden = False


def turn_off(flags: Mapping[str, Any]) -> None:
    """Call it before importing users' code, which may be the first to load gRPC."""
    global _overridden
    found = read_environment(["no_grpc"]).get("no_grpc")
    no_grpc = str(flags.get("no_grpc", found and found.value)).lower() in _TRUE
    if not no_grpc and _VARIABLE not in os.environ:
        os.environ[_VARIABLE], _overridden = "0", True


def restore_environment() -> None:
    """gRPC reads the variable once. The programs that this one starts should not inherit it."""
    if _overridden:
        os.environ.pop(_VARIABLE, None)
