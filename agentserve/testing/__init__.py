"""Test skills through the real dispatcher and task engine, with no sockets."""

from agentserve.client.caller import Caller
from agentserve.client.sync import SyncCaller
from agentserve.testing.client import SyncTestCaller, TestCaller, TestClient

__all__ = ["Caller", "SyncCaller", "SyncTestCaller", "TestCaller", "TestClient"]
