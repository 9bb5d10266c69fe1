import re
import runpy
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient

from tests.support.processes import ROOT
from tests.support.wires import mqtt


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


async def test_the_sensor_answers_over_mqtt(serve, stack):
    wire = mqtt.Wire(await serve(example("sensor.py")["agent"], mqtt="local"))
    await wire.connect()
    stack.push_async_callback(wire.disconnect)
    assert (await wire.result(agent="sensor"))["load"] >= 0
    frames = await (await wire.open("watch", {"count": 2, "seconds": 0.01}, agent="sensor")).rest()
    assert [frame["event"] for frame in frames] == ["chunk", "chunk", "result"]


def test_the_shop_inside_fastapi(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with TestClient(example("inside_fastapi.py")["app"]) as http:
        assert http.get("/agents/shop/price?sku=tea").json() == http.get("/menu").json()["tea"] == 350
        assert http.get("/agents/shop/price?sku=gin").json()["status"] == 404


@pytest.mark.slow
def test_the_fleet_starts_by_one_command(tmp_path):
    command = [sys.executable, ROOT / "examples/fleet/demo.py", "--stay"]
    shown = subprocess.run(command, cwd=tmp_path, input="\n", capture_output=True, text=True, timeout=150)
    assert (shown.returncode, shown.stderr) == (0, "")
    *lines, console, _ = shown.stdout.splitlines()
    assert re.fullmatch(r"Open http://127.0.0.1:\d+/console#fleet and sign in with \w+", console)
    expected = re.search(r"```text\n(Listed.*?)```", (ROOT / "docs/fleets.md").read_text(), re.DOTALL)[1]
    assert sorted(lines) == sorted(expected.splitlines())
