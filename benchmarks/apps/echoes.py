"""The floors for gRPC and MQTT: each library answering with no work done."""

import asyncio
import socket
import sys
from typing import Any

import aiomqtt
import grpc
import uvloop
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from agentserve.transports.grpc import agent_pb2, agent_pb2_grpc

NO_DELAY = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]


class Echo(agent_pb2_grpc.AgentServiceServicer):
    async def Invoke(self, request: agent_pb2.Call, context: Any) -> agent_pb2.Event:
        return agent_pb2.Event(result_json=request.params_json)


async def serve_grpc(port: int) -> None:
    server = grpc.aio.server()
    agent_pb2_grpc.add_AgentServiceServicer_to_server(Echo(), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


async def serve_mqtt(port: int, broker_port: int) -> None:
    version = aiomqtt.ProtocolVersion.V5
    async with aiomqtt.Client("127.0.0.1", broker_port, protocol=version, socket_options=NO_DELAY) as client:
        await client.subscribe("agents/echo/invoke", qos=1)
        with socket.create_server(("127.0.0.1", port)):  # says that it is ready
            async with asyncio.TaskGroup() as replies:
                async for message in client.messages:
                    properties = Properties(PacketTypes.PUBLISH)
                    properties.CorrelationData = message.properties.CorrelationData
                    topic = message.properties.ResponseTopic
                    replies.create_task(client.publish(topic, message.payload, qos=1, properties=properties))


if __name__ == "__main__":
    uvloop.run({"grpc": serve_grpc, "mqtt": serve_mqtt}[sys.argv[1]](*map(int, sys.argv[2:])))
