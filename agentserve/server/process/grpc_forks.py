"""gRPC's own fork handlers, without which a forked child cannot make gRPC calls.

They are meant for clients. Beside a server they print a line at each fork, and often abort a child that is
forked during an RPC. So they are off, unless users' code has loaded gRPC and may rely on them.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NoReturn

_SUPPORT, _VERBOSITY = "GRPC_ENABLE_FORK_SUPPORT", "GRPC_VERBOSITY"


def configure() -> Callable[[], object]:
    """Call it between importing users' code and starting gRPC, which reads its variables once.

    Returns what restores the environment afterwards, for the programs that this one starts.
    """
    name, value = (_VERBOSITY, "ERROR") if "grpc" in sys.modules else (_SUPPORT, "0")
    if name in os.environ:
        return lambda: None
    os.environ[name] = value
    if name == _SUPPORT:
        os.register_at_fork(after_in_child=_refuse_channels)
    return lambda: os.environ.pop(name, None)


def _refuse_channels() -> None:
    """A call on one would hang, whatever its timeout."""

    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise RuntimeError(
            "gRPC cannot be used in a child that was forked from a gRPC server. Start the child by `spawn`, "
            f"or `import grpc` at the top of your module, or set {_SUPPORT}=1."
        )

    for module in filter(None, map(sys.modules.get, ("grpc", "grpc.aio"))):
        vars(module).update(insecure_channel=refuse, secure_channel=refuse)
