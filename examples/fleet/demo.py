"""Starts Mosquitto and three pumps that have no open port, and calls them.

python examples/fleet/demo.py [--stay]
"""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import aiomqtt

from agentserve import Client

SITES = {"pump-1": "north", "pump-2": "north", "pump-3": "south"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Fleet:
    """The processes, which end with `stack`."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.port = free_port()
        mosquitto = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin:/opt/homebrew/sbin")
        if mosquitto is None:
            sys.exit("Install Mosquitto: `apt install mosquitto` or `brew install mosquitto`.")
        self._start([mosquitto, "-p", str(self.port)], " running")
        self.pumps = {name: self.start_pump(name) for name in SITES}

    def start_pump(self, name: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "agentserve", "run", str(Path(__file__).with_name("pump.py"))]
        command += ["--mqtt", f"mqtt://127.0.0.1:{self.port}", "--no-http", "--no-grpc", "--no-unix"]
        command += ["--device", name, "--device-label", f"site={SITES[name]}"]
        return self._start([*command, "--state-dir", str(self._folder / name)], "is ready")

    def start_registry(self, admin_key: str) -> str:
        """Returns the address of its console, which shows the pumps and calls them."""
        port = free_port()
        command = [sys.executable, "-m", "agentserve", "registry", "--console", "--list-broker"]
        command += ["--mqtt", f"mqtt://127.0.0.1:{self.port}", "--admin-key", admin_key, "--port", str(port)]
        command += ["--no-tls", "--no-grpc", "--no-unix", "--embedding-model", "off"]
        self._start([*command, "--state-dir", str(self._folder / "registry")], "is ready")
        return f"http://127.0.0.1:{port}/console#fleet"

    def _start(self, command: list[str], when_ready: str) -> subprocess.Popen[bytes]:
        log = self._folder / f"{time.monotonic_ns()}.log"
        with log.open("w") as output:
            process = self._stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
        self._stack.callback(process.terminate)
        while when_ready not in log.read_text():
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        return process


async def show(fleet: Fleet, uri: str) -> None:
    async with Client(allow_networks=["127.0.0.1/32"]) as client:
        async for device in client.devices(uri):
            print("Listed:", device["device"], device["labels"])

        print("One:", await client.call(f"{uri}/set_speed", {"rpm": 900}, device="pump-3"))

        async for reply in client.broadcast(f"{uri}/set_speed", {"rpm": 1200}, labels={"site": "north"}):
            print("North:", reply.device, reply.problem or reply.result)

        task = await client.submit(f"{uri}/flush", device="pump-1")
        print("Task:", (await task.get())["device"], await task.result())

        fleet.pumps["pump-2"].terminate()
        await asyncio.to_thread(fleet.pumps["pump-2"].wait)
        await client.send(f"{uri}/set_speed", {"rpm": 600}, device="pump-2", ttl=3600)
        await asyncio.to_thread(fleet.start_pump, "pump-2")
        status = await client.call(f"{uri}/status", device="pump-2", wait_for_device=True)
        print("Back from an absence:", status)

        async with aiomqtt.Client("127.0.0.1", fleet.port) as sensor:
            await sensor.subscribe("alarms/dry")
            await sensor.publish("tank/level", "3.5", qos=1)
            for _ in ("pump-2", "pump-3"):  # those that were running
                print("Alarm:", (await anext(sensor.messages)).payload.decode())


if __name__ == "__main__":
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        fleet = Fleet(stack)
        uri = f"agent+mqtt://127.0.0.1:{fleet.port}/pump"
        asyncio.run(show(fleet, uri))
        if "--stay" in sys.argv:
            key = secrets.token_hex(8)
            print(f"Open {fleet.start_registry(key)} and sign in with {key}")
            input(f"Try `agentserve devices {uri}` in another terminal. Enter stops the fleet. ")
