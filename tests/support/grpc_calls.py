import json

import grpc
import pytest
from grpc_status import rpc_status

from agentserve.transports.grpc import agent_pb2 as pb
from tests.support.wires.grpc import problem_document


def call(skill, meta=None, **params):
    return pb.Call(skill=skill, params_json=json.dumps(params), meta=meta)


async def result(rpc):
    return json.loads((await rpc).result_json)


async def failure(rpc):
    """The name of the status code, and the problem in the details as gRPC's own library reads them."""
    code = await rpc.code()
    assert code is not grpc.StatusCode.OK
    problem = pb.Problem()
    status = await rpc_status.aio.from_call(rpc)
    assert status is not None and status.details[0].Unpack(problem), await rpc.details()
    return code.name, problem_document(problem)


async def bare_failure(rpc):
    """The name of a status code that gRPC itself gave."""
    with pytest.raises(grpc.RpcError) as caught:
        await rpc
    return caught.value.code().name
