"""A2A's gRPC services, 1.0 and 0.3, on the server's gRPC port."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from a2a.compat.v0_3 import a2a_v0_3_pb2
from a2a.types import a2a_pb2
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.rpc import code_pb2, error_details_pb2, status_pb2

from agentserve.bridges.a2a.bridge import A2aBridge
from agentserve.bridges.a2a.callers import WEIGHT, A2aCaller
from agentserve.bridges.a2a.conversions import to_dict, to_proto
from agentserve.bridges.a2a.wire import legacy
from agentserve.client.foreign import a2a_errors as errors
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.memory import SMALL, cost_of
from agentserve.core.problems import Problem, stalled
from agentserve.descriptors.addresses import Site
from agentserve.transports.grpc.callers import Rpc, base_url_for, conclude, deadline_of, meta_of, peer_of
from agentserve.transports.grpc.listener import GrpcListener
from agentserve.transports.grpc.statuses import DETAILS_KEY
from agentserve.transports.grpc.writer import RPC_OVER

# Names the agent where a request has no `tenant`.
AGENT_KEY = "x-a2a-agent"
# Clients refuse trailers beyond 8 KiB, and the message may triple in size.
_MOST_MESSAGE = 400
_MOST_DETAILS = 3500


class GrpcBindings:
    def __init__(self, dispatcher: Dispatcher, site: Site, bridge: A2aBridge) -> None:
        self._dispatcher = dispatcher
        self._site = site
        default = dispatcher.catalog.default_agent
        self._default = default.key if default else None
        self._bridge = bridge
        self._legacy = legacy.Legacy(bridge)

    def add_to(self, listener: GrpcListener) -> None:
        for module in (a2a_pb2, a2a_v0_3_pb2):
            service = module.DESCRIPTOR.services_by_name["A2AService"]
            handlers: dict[str, Any] = {}
            for method in service.methods:
                kind = (
                    grpc.unary_stream_rpc_method_handler
                    if method.server_streaming
                    else grpc.unary_unary_rpc_method_handler
                )
                handlers[method.name] = kind(functools.partial(self._serve, method, module is a2a_v0_3_pb2))
            listener.add_service(service, handlers)

    async def _serve(self, method: MethodDescriptor, is_legacy: bool, body: bytes, rpc: Rpc) -> bytes | None:
        meta, peer, limits = meta_of(rpc), peer_of(rpc), self._dispatcher.limits
        caller = A2aCaller(
            meta.get(AGENT_KEY, self._default), body, meta, peer, self._dispatcher.dispatch, legacy=is_legacy
        )
        caller.base_url, caller.deadline = base_url_for(peer, self._site), deadline_of(rpc)
        reply = b""

        async def send(response: Message) -> None:
            nonlocal reply
            reply = response.SerializeToString()
            if method.server_streaming:
                try:
                    async with asyncio.timeout(limits.stall_timeout):
                        await rpc.write(reply)
                except TimeoutError:
                    raise stalled(limits.stall_timeout) from None
                except RPC_OVER:
                    raise Problem.of("cancelled", "The caller went away.") from None

        claim = self._dispatcher.resources.memory.claim(caller.call("a2a")) if len(body) > SMALL else None
        try:
            caller.require_version(meta.get("a2a-version"))
            if claim is not None:
                await claim.hold(len(body), WEIGHT * cost_of(body, is_json=False))
            await self._run(method, caller, send)
            conclude(rpc, None, caller.reply_meta)
        except Exception as error:
            _fail(rpc, caller.problem(error, self._dispatcher))
        finally:
            if claim is not None:
                claim.release()
        return None if method.server_streaming else reply

    async def _run(
        self, method: MethodDescriptor, caller: A2aCaller, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        try:
            request: Any = message_factory.GetMessageClass(method.input_type).FromString(caller.body)
        except DecodeError:
            raise errors.refusal(
                "unreadable", f"The request is not a {method.input_type.full_name}."
            ) from None
        if caller.legacy:
            await self._legacy.proto(legacy.METHODS[method.name], caller, request, send)
            return
        caller.agent = request.tenant or caller.agent
        response = message_factory.GetMessageClass(method.output_type)
        if method.server_streaming:
            await self._bridge.stream(
                method.name, caller, to_dict(request), lambda one: send(to_proto(one, response))
            )
        else:
            await send(to_proto(await self._bridge.unary(method.name, caller, to_dict(request)), response))


def _fail(rpc: Rpc, problem: Problem) -> None:
    code = errors.kind_of(problem).grpc
    message = problem.detail.encode()[:_MOST_MESSAGE].decode(errors="ignore")
    status = status_pb2.Status(code=code_pb2.Code.Value(code), message=message)
    info, *violations = errors.details(problem)
    found = error_details_pb2.ErrorInfo(reason=info["reason"][:128], domain=info["domain"])
    for name, text in info["metadata"].items():
        if found.ByteSize() + len(name.encode()) + len(text.encode()) < _MOST_DETAILS // 2:
            found.metadata[name] = text
    status.details.add().Pack(found)
    for detail in violations:
        listed = json_format.ParseDict(detail, error_details_pb2.BadRequest(), ignore_unknown_fields=True)
        while listed.field_violations and status.ByteSize() + listed.ByteSize() > _MOST_DETAILS:
            del listed.field_violations[len(listed.field_violations) // 2 :]
        status.details.add().Pack(listed)
    rpc.set_code(grpc.StatusCode[code])
    rpc.set_details(message)
    rpc.set_trailing_metadata(((DETAILS_KEY, status.SerializeToString()),))
