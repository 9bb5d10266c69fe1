import contextlib
import gc
import os
import pkgutil
import tempfile
from pathlib import Path

import pytest
import uvloop
from hypothesis import HealthCheck, settings

from agentserve import Server
from agentserve.core.dispatch.access import Public
from agentserve.core.operations import Operation
from agentserve.server import server as server_module
from tests.support import fixtures, wires
from tests.support.processes import FREE_PORTS, ServerProcess

pytest_plugins = [f"{fixtures.__name__}.{module.name}" for module in pkgutil.iter_modules(fixtures.__path__)]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The frame handling that these share is covered by client-wss in every run.
SLOW_WIRES = ("client-unix", "client-grpc", "client-mqtt")
YOUNG_OBJECTS = 10_000
YOUNG_COLLECTIONS_PER_FULL = 10


def pytest_configure(config):
    gc.set_threshold(YOUNG_OBJECTS, 10, 10**9)  # a full collection can outlast a test's short timeout
    config.addinivalue_line("markers", "large_messages: needs messages beyond the size of a Matrix event")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


def pytest_runtest_logfinish():
    """Full garbage collections run here, between tests."""
    if gc.get_count()[2] > YOUNG_COLLECTIONS_PER_FULL:
        gc.collect()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A captured log may hold a lone surrogate, which xdist cannot send."""
    report = yield
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return report


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


def pytest_generate_tests(metafunc):
    """A test that takes a wire runs once on each transport that can do what it asks."""
    if "wire_class" not in metafunc.fixturenames:
        return
    marks = {mark.name: mark.args for mark in metafunc.definition.iter_markers()}
    if any("wire_class" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")):
        return
    folder = metafunc.definition.path.parent.name
    fitting = [
        pytest.param(name, marks=[pytest.mark.slow] if getattr(wire, "slow", name in SLOW_WIRES) else [])
        for name in wires.NAMES
        if (wire := wires.wire_class(name))
        and (wire.two_way or "two_way" not in marks)
        and (wire.raw or "raw_frames" not in marks)
        and (getattr(wire, "large_messages", True) or "large_messages" not in marks)
        and folder in getattr(wire, "folders", [folder])
        and wire.transport in marks.get("only_on", [wire.transport])
    ]
    metafunc.parametrize("wire_class", fitting, indirect=True)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """No test reads the developer's settings or leaves anything in their folders."""
    for name in [name for name in os.environ if name.startswith("AGENTSERVE_") or name == "PORT"]:
        monkeypatch.delenv(name)
    with tempfile.TemporaryDirectory(prefix="as-", dir="/tmp") as folder:  # short, for socket paths
        for name in ("RUNTIME_DIR", "CONFIG_HOME", "STATE_HOME"):
            monkeypatch.setenv(f"XDG_{name}", folder)
        monkeypatch.setenv("AGENTSERVE_MQTT", "off")
        yield Path(folder)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, tmp_path):
    """Starts a Server in this process, on free loopback ports."""

    async def start(agents, **options):
        defaults = {"port": 0, "grpc_port": 0, "state_dir": tmp_path / "state", "grace": 0}
        return await stack.enter_async_context(Server(agents, **(defaults | options)))

    return start


@pytest.fixture
def extend(monkeypatch):
    """Adds a feature, a function of the runtime, to the servers that the test goes on to start."""

    def add(install):
        before = server_module.install_features
        monkeypatch.setattr(
            server_module, "install_features", lambda runtime: (before(runtime), install(runtime))
        )

    return add


@pytest.fixture
def declare(extend):
    """Adds an operation to those servers. It is public unless the test says otherwise."""

    def add(name, handler, **options):
        operation = Operation(name, handler, **{"access": Public()} | options)
        extend(lambda runtime: runtime.dispatcher.declare(operation))

    return add


@pytest.fixture
def run(tmp_path):
    """Starts `agentserve run` in the test's folder. Call `.ready()` on what it returns."""
    started = []

    def start(target, *flags, **options):
        started.append(ServerProcess(["run", target, *FREE_PORTS, *flags], tmp_path, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def wire_class(request):
    return wires.wire_class(request.param)


@pytest.fixture
def connect(stack, wire_class):
    """Opens a raw client of the test's transport to a running server."""

    async def open_wire(server, **options):
        wire = wire_class(server)
        await wire.connect(**options)
        stack.push_async_callback(wire.disconnect)
        return wire

    return open_wire


@pytest.fixture
def wire_to(request, serve, connect, wire_class):
    """Serves agents and connects to them, once for each transport."""
    needed = wire_class.settings(request)

    async def start(agents, **options):
        return await connect(await serve(agents, **(needed | options)))

    return start
