"""Skills that start processes. What the children find is told through files in the working folder."""

import asyncio
import atexit
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from agentserve import Agent, Context

FORK = multiprocessing.get_context("fork")
STATE = """
import psutil, signal
bound = [each for each in psutil.Process().net_connections("all") if each.laddr]
print(bound, signal.getsignal(15).name, signal.getsignal(2).__name__, signal.pthread_sigmask(0, []))
"""


def note(text):
    with Path("notes.txt").open("a") as notes:
        print(text, file=notes)


def square(number):
    return number * number


def terminated():
    """Before the child can have run a line of its own."""
    child = FORK.Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join(60)
    return child.exitcode


def bare_fork(ending):
    if not (pid := os.fork()):
        if ending == "raise":
            raise LookupError("in the child")
        return sys.exit(3) if ending == "exit" else None
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


async def lifespan():
    early["lifespan"] = [terminated(), bare_fork("exit")]
    yield
    note("torn down")


if os.getenv("USES_GRPC"):
    import grpc  # noqa: F401

early = {}
if multiprocessing.current_process().name == "MainProcess":
    early["import"] = terminated()
    atexit.register(note, "atexit")
agent = Agent("sample", lifespan=lifespan)


@agent.skill
async def at_start() -> dict:
    return early


@agent.skill
async def signalled(number: int) -> int | None:
    ours, theirs = FORK.Pipe()

    def wait():
        try:
            theirs.send(signal.set_wakeup_fd(-1))
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            sys.exit(7)

    child = FORK.Process(target=wait)
    child.start()
    assert ours.recv() == -1
    os.kill(child.pid, number)
    await asyncio.to_thread(child.join, 60)
    return child.exitcode


@agent.skill
async def at_once() -> list[int | None]:
    return [terminated() for _ in range(10)]


@agent.skill
def at_once_sync() -> list[int | None]:
    return [terminated() for _ in range(10)]


@agent.skill
async def bare(ending: str) -> int | None:
    if not (pid := os.fork()):
        if ending == "raise":
            raise LookupError("in the child")
        return sys.exit(3) if ending == "exit" else None
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@agent.skill
def bare_sync(ending: str) -> int | None:
    return bare_fork(ending)


@agent.skill
async def pools(method: str) -> list[int]:
    context = multiprocessing.get_context(method)
    with ProcessPoolExecutor(1, context) as executor:
        first = await asyncio.get_running_loop().run_in_executor(executor, square, 3)
    with context.Pool(1) as pool:
        return [first, *pool.map(square, [4])]


@agent.skill(task=True)
async def pool_in_task(ctx: Context) -> list[int]:
    return await ctx.step("squares", pools, "fork")


@agent.skill
async def linger() -> int:
    """The child has let go of what it will by the time that this returns."""
    ours, theirs = FORK.Pipe(duplex=False)
    if not (pid := os.fork()):
        theirs.send(None)
        time.sleep(600)
        os._exit(0)
    ours.recv()
    return pid


def check_health(port):
    import grpc

    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60).hex()


@agent.skill
def rpc_from_child(port: int) -> str:
    with ProcessPoolExecutor(1, FORK) as executor:
        checking = executor.submit(check_health, port)
        return str(checking.exception() or checking.result())


@agent.skill
async def hold() -> AsyncIterator[str]:
    yield "holding"
    await asyncio.Event().wait()


@agent.skill
def own_descriptors(port: int) -> str:
    """One is connected to the server's own port."""
    socket.setdefaulttimeout(60)
    with socket.create_connection(("127.0.0.1", port)) as caller, open("own.txt", "w") as file:
        ours, theirs = socket.socketpair()
        theirs.settimeout(None)

        def work():
            caller.sendall(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n")
            print("written", file=file, flush=True)
            theirs.sendall(caller.recv(15))

        child = FORK.Process(target=work)
        child.start()
        child.join()
        assert os.get_blocking(theirs.fileno())
        return ours.recv(15).decode()


@agent.skill
async def programs() -> list[str]:
    command = [sys.executable, "-c", STATE]
    child = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    outputs = [(await child.communicate())[0], subprocess.check_output(command, close_fds=False)]
    return [output.decode().strip() for output in outputs] + [
        json.dumps(os.getenv("GRPC_ENABLE_FORK_SUPPORT"))
    ]
