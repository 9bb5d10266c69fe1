"""The standard health service, which reports what /readyz does."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection
from typing import Any

import grpc
from grpc_health.v1 import health_pb2

from agentserve.transports.grpc.callers import Rpc

SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"]
# The name to probe for liveness, as /healthz is: trouble with a store is no reason for a restart.
LIVENESS = "liveness"

_Response = health_pb2.HealthCheckResponse
_POLL_SECONDS = 1.0


class Health:
    """The library's servicer must be told of each change, and its watches would hold up a shutdown."""

    def __init__(self, services: Collection[str], ready: Callable[[], bool]) -> None:
        self._services = services
        self._ready = ready
        self._draining = asyncio.Event()

    def handlers(self) -> dict[str, grpc.RpcMethodHandler[Any, Any]]:
        codecs = (health_pb2.HealthCheckRequest.FromString, _Response.SerializeToString)
        return {
            "Check": grpc.unary_unary_rpc_method_handler(self.check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(self.watch, *codecs),
        }

    def drain(self) -> None:
        self._draining.set()

    async def check(self, request: Any, rpc: Rpc) -> Any:
        status = self._status(request.service)
        if status == _Response.SERVICE_UNKNOWN:
            rpc.set_code(grpc.StatusCode.NOT_FOUND)
            rpc.set_details("There is no such service. The empty name stands for the whole server.")
        return _Response(status=status)

    async def watch(self, request: Any, rpc: Rpc) -> None:
        told = None
        while True:
            last = self._draining.is_set()
            if (status := self._status(request.service)) != told:
                await rpc.write(_Response(status=(told := status)))
            if last:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._draining.wait()

    def _status(self, service: str) -> Any:
        if service == LIVENESS:
            return _Response.SERVING
        if service and service not in self._services:
            return _Response.SERVICE_UNKNOWN
        return _Response.SERVING if self._ready() and not self._draining.is_set() else _Response.NOT_SERVING
