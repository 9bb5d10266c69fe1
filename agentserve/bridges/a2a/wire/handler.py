"""The SDK's `RequestHandler` on the bridge. The SDK's translation of 0.3 stands on it; 1.0 does not."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.types import a2a_pb2 as pb
from google.protobuf.message import Message

from agentserve.bridges.a2a.bridge import A2aBridge
from agentserve.bridges.a2a.callers import A2aCaller
from agentserve.bridges.a2a.conversions import M, to_dict, to_proto
from agentserve.client.foreign.a2a_parts import Json


def context_for(caller: A2aCaller) -> ServerCallContext:
    return ServerCallContext(state={"caller": caller})


class Handler(RequestHandler):
    """Its methods raise Problems, which hold more than the SDK's errors can."""

    def __init__(self, bridge: A2aBridge) -> None:
        self._bridge = bridge

    async def on_message_send(
        self, params: pb.SendMessageRequest, context: ServerCallContext
    ) -> pb.Task | pb.Message:
        response = await self._unary("SendMessage", params, context, pb.SendMessageResponse)
        return response.task if response.HasField("task") else response.message

    def on_message_send_stream(
        self, params: pb.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any, None]:
        return self._stream("SendStreamingMessage", params, context)

    def on_subscribe_to_task(
        self, params: pb.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Any, None]:
        return self._stream("SubscribeToTask", params, context)

    async def on_get_task(self, params: pb.GetTaskRequest, context: ServerCallContext) -> pb.Task:
        return await self._unary("GetTask", params, context, pb.Task)

    async def on_list_tasks(
        self, params: pb.ListTasksRequest, context: ServerCallContext
    ) -> pb.ListTasksResponse:
        return await self._unary("ListTasks", params, context, pb.ListTasksResponse)

    async def on_cancel_task(self, params: pb.CancelTaskRequest, context: ServerCallContext) -> pb.Task:
        return await self._unary("CancelTask", params, context, pb.Task)

    async def on_create_task_push_notification_config(
        self, params: pb.TaskPushNotificationConfig, context: ServerCallContext
    ) -> pb.TaskPushNotificationConfig:
        return await self._unary(
            "CreateTaskPushNotificationConfig", params, context, pb.TaskPushNotificationConfig
        )

    async def on_get_task_push_notification_config(
        self, params: pb.GetTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> pb.TaskPushNotificationConfig:
        return await self._unary(
            "GetTaskPushNotificationConfig", params, context, pb.TaskPushNotificationConfig
        )

    async def on_list_task_push_notification_configs(
        self, params: pb.ListTaskPushNotificationConfigsRequest, context: ServerCallContext
    ) -> pb.ListTaskPushNotificationConfigsResponse:
        response = pb.ListTaskPushNotificationConfigsResponse
        return await self._unary("ListTaskPushNotificationConfigs", params, context, response)

    async def on_delete_task_push_notification_config(
        self, params: pb.DeleteTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> None:
        await self._bridge.unary("DeleteTaskPushNotificationConfig", context.state["caller"], to_dict(params))

    async def on_get_extended_agent_card(
        self, params: pb.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> pb.AgentCard:
        return await self._unary("GetExtendedAgentCard", params, context, pb.AgentCard)

    async def _unary(self, method: str, params: Message, context: ServerCallContext, response: type[M]) -> M:
        return to_proto(await self._bridge.unary(method, context.state["caller"], to_dict(params)), response)

    async def _stream(
        self, method: str, params: Message, context: ServerCallContext
    ) -> AsyncGenerator[Any, None]:
        """The bridge pushes and the SDK pulls, so a task and a queue of one stand between them."""
        queue: asyncio.Queue[Json | Exception | None] = asyncio.Queue(1)

        async def produce() -> None:
            try:
                await self._bridge.stream(method, context.state["caller"], to_dict(params), queue.put)
            except Exception as error:
                await queue.put(error)
            else:
                await queue.put(None)

        producer = asyncio.create_task(produce())
        try:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                response = to_proto(item, pb.StreamResponse)
                yield getattr(response, response.WhichOneof("payload"))
        finally:
            producer.cancel()
