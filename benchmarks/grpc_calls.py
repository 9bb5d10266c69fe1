"""Server CPU per gRPC call, beside a bare grpc.aio echo in the same run.

python benchmarks/grpc_calls.py [--calls N] [--rounds N]
"""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile

import grpc
import psutil
import uvloop

from agentserve import Agent, Server, skill
from agentserve.transports.grpc import codec

IN_FLIGHT = 64
FRAME = {"agent": "sums", "skill": "add", "params": b'{"a":2,"b":3}'}


@skill
async def add(a: int, b: int) -> int:
    return a + b


async def serve_ours(pipe):
    with tempfile.TemporaryDirectory() as folder:
        settings = {"port": 0, "grpc_port": 0, "no_tls": True, "no_unix": True, "mqtt": "off"}
        async with Server(Agent("sums", skills=[add]), state_dir=folder, **settings) as server:
            pipe.send(server.addresses.grpc.removeprefix("grpc://"))
            await asyncio.to_thread(pipe.recv)


async def serve_bare(pipe):
    async def echo(message, rpc):
        return message

    async def echo_stream(_, rpc):
        while (message := await rpc.read()) is not grpc.aio.EOF:
            await rpc.write(message)

    handlers = {
        "Invoke": grpc.unary_unary_rpc_method_handler(echo),
        "Session": grpc.stream_stream_rpc_method_handler(echo_stream),
    }
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(codec.SERVICE, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    pipe.send(f"127.0.0.1:{port}")
    await asyncio.to_thread(pipe.recv)
    await server.stop(0)


def child(serve, pipe):
    uvloop.run(serve(pipe))


async def unary(channel, calls):
    invoke, message = channel.unary_unary(codec.INVOKE), codec.encode_call(FRAME)

    async def caller():
        for _ in range(calls // IN_FLIGHT):
            await invoke(message)

    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
    return calls // IN_FLIGHT * IN_FLIGHT


async def session(channel, calls):
    stream = channel.stream_stream(codec.SESSION)()
    batch = b"".join(codec.encode_requests({"id": number, **FRAME}) for number in range(IN_FLIGHT))
    batches = calls * 10 // IN_FLIGHT
    for _ in range(batches):
        await stream.write(batch)
        answered = 0
        while answered < IN_FLIGHT:
            reply = await stream.read()
            events = [] if reply == batch else codec.parse("Events", reply).events
            assert all(event.result_json == b"5" for event in events)
            answered += len(events) or IN_FLIGHT
    stream.cancel()
    return batches * IN_FLIGHT


async def measure(servers, calls, rounds):
    for load in (unary, session):
        costs = {name: [] for name in servers}
        for _ in range(rounds):
            for name, (process, address) in servers.items():
                async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                    await load(channel, IN_FLIGHT * 2)
                    before = sum(process.cpu_times()[:2])
                    made = await load(channel, calls)
                    costs[name].append((sum(process.cpu_times()[:2]) - before) / made * 1e6)
        ours, bare = (statistics.median(costs[name]) for name in ("ours", "bare"))
        print(f"{load.__name__:8} ours {ours:.0f} µs, bare {bare:.0f} µs, ratio {ours / bare:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    context, servers, children = multiprocessing.get_context("spawn"), {}, []
    try:
        for name, serve in (("ours", serve_ours), ("bare", serve_bare)):
            near, far = context.Pipe()
            process = context.Process(target=child, args=(serve, far))
            process.start()
            far.close()
            children.append((process, near))
            servers[name] = (psutil.Process(process.pid), near.recv())
        uvloop.run(measure(servers, options.calls, options.rounds))
    finally:
        for process, pipe in children:
            if process.is_alive():
                pipe.send("stop")
            process.join()


if __name__ == "__main__":
    main()
