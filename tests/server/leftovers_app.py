"""Leaves threads and processes behind: those that $AT_IMPORT, $IN_LIFESPAN or a call name."""

import asyncio
import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import aiosqlite

from agentserve import Agent

kept = []


def note(text):
    with Path("notes.txt").open("a") as notes:
        print(text, file=notes)


def ignore_sigterm(ready):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ready.set()
    time.sleep(600)


def chatter():
    while True:
        print(end="", flush=True)
        time.sleep(0.001)


def finish_when_released():
    while not Path("release").exists():
        time.sleep(0.01)
    note("finished")


def start(kind):
    match kind:
        case "thread":
            threading.Thread(target=chatter, name="poller").start()
        case "brief-thread":
            threading.Thread(target=finish_when_released, name="uploader").start()
        case "brief-child":
            multiprocessing.Process(target=finish_when_released, name="encoder").start()
        case "daemon" | "child":
            multiprocessing.Process(
                target=time.sleep, args=(600,), daemon=kind == "daemon", name=kind
            ).start()
        case "stubborn":
            ready = multiprocessing.Event()
            multiprocessing.Process(target=ignore_sigterm, args=(ready,), daemon=True, name=kind).start()
            ready.wait()
        case "queue":
            kept.append(multiprocessing.Queue())
            kept[-1].put(bytes(2**20))
        case "busy-threads":
            kept.append(ThreadPoolExecutor(1, "busy"))
            kept[-1].submit(time.sleep, 600)
        case "busy-spawned":
            kept.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            kept[-1].submit(abs, 1).result()
            kept[-1].submit(time.sleep, 600)
        case "busy-pool":
            kept.append(multiprocessing.Pool(1))
            kept[-1].apply_async(time.sleep, (600,))
        case "idle":
            kept.extend([ThreadPoolExecutor(1), ProcessPoolExecutor(1), multiprocessing.Pool(1)])
            kept[-3].submit(abs, 1).result(), kept[-2].submit(abs, 1).result(), kept[-1].apply(abs, (1,))
            kept.append(multiprocessing.Manager())
        case "fail":
            raise RuntimeError("the index is missing")
        case _:
            sys.exit(f"There is no {kind}.")


async def start_all(kinds):
    for kind in kinds:
        if kind == "aiosqlite":
            kept.append(await aiosqlite.connect(":memory:"))
        else:
            start(kind)


async def lifespan():
    await start_all(os.getenv("IN_LIFESPAN", "").split())
    if os.getenv("OWNED_POOLS"):
        with multiprocessing.Pool(2) as pool, ProcessPoolExecutor(1) as executor:
            pool.map(abs, [1, 2])
            executor.submit(time.sleep, 600)
            yield
    else:
        yield
    note("torn down")


if multiprocessing.current_process().name == "MainProcess":
    atexit.register(lambda: note(f"atexit on {threading.current_thread().name}"))
    for name in os.getenv("AT_IMPORT", "").split():
        start(name)
agent = Agent("sample", lifespan=lifespan)


@agent.skill
async def leave(kinds: list[str]) -> None:
    await start_all(kinds)


@agent.skill(timeout=1)
async def crunch() -> None:
    await asyncio.get_running_loop().run_in_executor(ProcessPoolExecutor(1), time.sleep, 600)
