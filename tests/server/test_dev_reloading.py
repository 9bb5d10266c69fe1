"""Which files `agentserve dev` reloads for."""

import asyncio
import re

import httpx
import pytest

from tests.support.processes import FREE_PORTS, ROOT, ServerProcess
from tests.support.waiting import until

pytestmark = pytest.mark.slow

APP = """
import importlib.util, pathlib, runpy, tempfile
from agentserve import skill
from .prices import N

@skill
def price() -> int: return N

@skill
def late() -> int:
    import outside
    return outside.N

@skill
def make() -> None:
    pathlib.Path("made.py").write_text("x = 1")
    runpy.run_path("made.py")
    with tempfile.NamedTemporaryFile(suffix=".py") as file:
        spec = importlib.util.spec_from_file_location("passing", file.name)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""


class Dev:
    def __init__(self, folder, *flags):
        self.shop, self.library = folder / "project/src/shop", folder / "library"
        self.shop.mkdir(parents=True)
        self.library.mkdir()
        (self.shop / "app.py").write_text(APP)
        (self.shop / "prices.py").write_text("N = 1")
        (self.library / "outside.py").write_text("N = 1")
        arguments = ["dev", "src/shop/app.py", "--mqtt", "off", *FREE_PORTS, *flags]
        self.server = ServerProcess(arguments, folder / "project", {"PYTHONPATH": f"{ROOT}:{self.library}"})

    @property
    def reloaded_for(self):
        return re.findall(r"(\w+\.py) changed; reloading", self.server.stderr)

    async def after(self, change, text="  curl "):
        seen = self.server.stderr.count(text) if change else 0
        if change:
            change()
        await until(lambda: self.server.stderr.count(text) > seen, text, timeout=90)

    async def call(self, skill):
        url = f"{self.server.ready().addresses.http}/app/{skill}"
        return (await asyncio.to_thread(httpx.post, url, timeout=60)).raise_for_status().json()


@pytest.fixture
async def dev(tmp_path, request):
    started = Dev(tmp_path, *getattr(request, "param", ()))
    try:
        await started.after(None)
        yield started
    finally:
        started.server.process.terminate()
        started.server.process.wait()
        started.server.kill()


@pytest.mark.parametrize("dev", [(), ("--workers", 2)], indirect=True)
async def test_only_a_file_that_was_imported_reloads(dev):
    await dev.call("make")
    (dev.shop / "unused.py").write_text("")
    assert await dev.call("late") == 1
    await dev.after(lambda: (dev.library / "outside.py").write_text("N = 2"))
    assert (await dev.call("late"), dev.reloaded_for) == (2, ["outside.py"])


async def test_a_save_that_replaces_the_file_reloads_each_time(dev):
    for number in (2, 3):
        (dev.shop / "new.py").write_text(f"N = {number}")
        await dev.after(lambda: (dev.shop / "new.py").replace(dev.shop / "prices.py"))
        assert await dev.call("price") == number
    assert dev.reloaded_for == ["prices.py"] * 2


async def test_a_failed_import_is_tried_again_when_it_may_work(dev):
    prices, absent, waiting = dev.shop / "prices.py", dev.library / "absent.py", "Waiting for a change"
    await dev.after(prices.unlink, waiting)
    await dev.after(lambda: prices.write_text("from absent import N"), waiting)
    await dev.after(lambda: absent.write_text("N = ("), waiting)
    assert "SyntaxError" in dev.server.stderr
    await dev.after(lambda: absent.write_text("N = 4"))
    assert await dev.call("price") == 4
