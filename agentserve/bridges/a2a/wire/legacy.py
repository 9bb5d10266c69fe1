"""A2A 0.3, through the SDK's translations: its JSON-RPC, and the protobuf that its gRPC and REST share."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from a2a.compat.v0_3 import a2a_v0_3_pb2 as pb
from a2a.compat.v0_3 import types
from a2a.compat.v0_3.proto_utils import FromProto, ToProto
from a2a.compat.v0_3.request_handler import RequestHandler03
from a2a.utils.errors import A2AError, TaskNotFoundError
from google.protobuf import empty_pb2, json_format
from google.protobuf.message import Message

from agentserve.bridges.a2a.bridge import A2aBridge
from agentserve.bridges.a2a.callers import A2aCaller
from agentserve.bridges.a2a.conversions import legacy_json
from agentserve.bridges.a2a.requests import read
from agentserve.bridges.a2a.wire.handler import Handler, context_for
from agentserve.client.foreign.a2a_parts import Json
from agentserve.core.problems import Problem


class LegacyMethod(NamedTuple):
    jsonrpc: str
    handler: str  # the method of the SDK's RequestHandler03
    model: Any
    proto: type[Message]
    params: Callable[[Any], Any]  # from the protobuf request
    response: Callable[[Any], Message]  # from a result
    streams: bool = False


def _push_names(request: Any) -> Json:
    task, _, config = request.name.removeprefix("tasks/").partition("/pushNotificationConfigs/")
    return {"id": task, "pushNotificationConfigId": config}


def _push_config(request: pb.CreateTaskPushNotificationConfigRequest) -> types.TaskPushNotificationConfig:
    found = FromProto.task_push_notification_config_request(request)
    found.push_notification_config.id = found.push_notification_config.id or request.config_id
    return found


def _push_configs(found: list[types.TaskPushNotificationConfig]) -> Message:
    return pb.ListTaskPushNotificationConfigResponse(
        configs=map(ToProto.task_push_notification_config, found)
    )


_PUSH = "tasks/pushNotificationConfig"
# By their names in gRPC.
METHODS = {
    "SendMessage": LegacyMethod(
        "message/send", "on_message_send", types.SendMessageRequest,
        pb.SendMessageRequest, FromProto.message_send_params, ToProto.task_or_message,
    ),
    "SendStreamingMessage": LegacyMethod(
        "message/stream", "on_message_send_stream", types.SendStreamingMessageRequest,
        pb.SendMessageRequest, FromProto.message_send_params, ToProto.stream_response, streams=True,
    ),
    "GetTask": LegacyMethod(
        "tasks/get", "on_get_task", types.GetTaskRequest,
        pb.GetTaskRequest, FromProto.task_query_params, ToProto.task,
    ),
    "CancelTask": LegacyMethod(
        "tasks/cancel", "on_cancel_task", types.CancelTaskRequest,
        pb.CancelTaskRequest, FromProto.task_id_params, ToProto.task,
    ),
    "TaskSubscription": LegacyMethod(
        "tasks/resubscribe", "on_subscribe_to_task", types.TaskResubscriptionRequest,
        pb.TaskSubscriptionRequest, FromProto.task_id_params, ToProto.stream_response, streams=True,
    ),
    "CreateTaskPushNotificationConfig": LegacyMethod(
        f"{_PUSH}/set", "on_create_task_push_notification_config", types.SetTaskPushNotificationConfigRequest,
        pb.CreateTaskPushNotificationConfigRequest, _push_config, ToProto.task_push_notification_config,
    ),
    "GetTaskPushNotificationConfig": LegacyMethod(
        f"{_PUSH}/get", "on_get_task_push_notification_config", types.GetTaskPushNotificationConfigRequest,
        pb.GetTaskPushNotificationConfigRequest,
        lambda request: types.GetTaskPushNotificationConfigParams(**_push_names(request)),
        ToProto.task_push_notification_config,
    ),
    "ListTaskPushNotificationConfig": LegacyMethod(
        f"{_PUSH}/list", "on_list_task_push_notification_configs", types.ListTaskPushNotificationConfigRequest,
        pb.ListTaskPushNotificationConfigRequest,
        lambda request: {"id": request.parent.removeprefix("tasks/")}, _push_configs,
    ),
    "DeleteTaskPushNotificationConfig": LegacyMethod(
        f"{_PUSH}/delete", "on_delete_task_push_notification_config", types.DeleteTaskPushNotificationConfigRequest,
        pb.DeleteTaskPushNotificationConfigRequest, _push_names, lambda _: empty_pb2.Empty(),
    ),
    "GetAgentCard": LegacyMethod(
        "agent/getAuthenticatedExtendedCard", "on_get_extended_agent_card", types.GetAuthenticatedExtendedCardRequest,
        pb.GetAgentCardRequest, lambda _: None, ToProto.agent_card,
    ),
}  # fmt: skip
BY_JSONRPC = {method.jsonrpc: method for method in METHODS.values()}

Send = Callable[[Any], Awaitable[None]]


class Legacy:
    """`send` is given a method's one result, or each of a stream's."""

    def __init__(self, bridge: A2aBridge) -> None:
        self._handler = RequestHandler03(Handler(bridge))

    async def jsonrpc(self, method: LegacyMethod, caller: A2aCaller, params: Any, send: Send) -> None:
        await self._run(method, caller, params, lambda result: send(legacy_json(result)))

    async def proto(self, method: LegacyMethod, caller: A2aCaller, request: Message, send: Send) -> None:
        with translating():
            params = method.params(request)
        await self._run(method, caller, params, lambda result: send(method.response(result)))

    async def _run(self, method: LegacyMethod, caller: A2aCaller, params: Any, send: Send) -> None:
        request = read(method.model, {"id": 0, "params": params})
        outcome = getattr(self._handler, method.handler)(request, context_for(caller))
        if not method.streams:
            with translating():
                result = await outcome
            await send(result)
            return
        async with contextlib.aclosing(outcome):
            while True:
                with translating():
                    response = await anext(outcome, None)
                if response is None:
                    return
                event = response.result
                if isinstance(event, types.TaskStatusUpdateEvent) and method.jsonrpc == "message/stream":
                    event.final = event.final or event.status.state == types.TaskState.input_required
                await send(event)


@contextlib.contextmanager
def translating() -> Iterator[None]:
    """The bridge raises Problems, so these come from the SDK's reading of the request."""
    try:
        yield
    except TaskNotFoundError:
        raise Problem.of("task-not-found", "The task has no push notification config.") from None
    except (A2AError, json_format.Error, ValueError, OverflowError, KeyError) as error:
        raise Problem.of("invalid-input", f"The request is not valid: {str(error)[:200]}") from None
