"""What a failed call leaves behind."""

import gc
import weakref

from agentserve import Agent, Problem, Server
from agentserve.core.calls import Call, discard


async def test_a_failed_call_is_freed_without_the_collector(tmp_path):
    async def refuse() -> None:
        raise Problem(409, "No.")

    server = Server(Agent("sample", skills=[refuse]), state_dir=tmp_path)
    async with server.lifespan():
        call = Call(None, None, b"{}", {}, "test")
        gc.disable()
        try:
            assert (await server.runtime.dispatcher.dispatch(call, discard)).problem.status == 409
            left, call = weakref.ref(call), None
            assert left() is None
        finally:
            gc.enable()
