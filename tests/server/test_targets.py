"""Targets in packages. Each is loaded by a process of its own, since an import leaves much behind."""

import json
import os
import signal
import subprocess
import sys

import httpx
import pytest

from tests.support.processes import COMMAND, FREE_PORTS, ROOT, ServerProcess
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SKILL = """
print("loaded", __name__)
from agentserve import skill
@skill
def hi() -> str: return f"{__name__} {N}"
"""
RELATIVE = "from .prices import N" + SKILL
ABSOLUTE = "from shop.prices import N" + SKILL
BESIDE = "from prices import N" + SKILL
PRICES = "print('loaded prices'); N = 3"
SHOP = {"src/shop/__init__.py": "", "src/shop/prices.py": PRICES}
LOAD = """
import sys
from agentserve.server.targets import load_agents
for _ in range(2):
    [agent] = load_agents(sys.argv[1])
print(agent.name, agent.offered[0].function())
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            (folder / name).symlink_to(folder / text[3:])
        else:
            (folder / name).write_text(text)


def run(folder, *command, **options):
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{folder / 'installed'}"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, **options)


def shop(app, **others):
    return SHOP | {"src/shop/app.py": app} | {f"src/shop/{name}.py": text for name, text in others.items()}


def package(name, app, file="app"):
    return {f"{name}/__init__.py": "", f"{name}/prices.py": PRICES, f"{name}/{file}.py": app}


ALL_WAYS = "import prices, shop.prices as b, src.shop.prices as c\nassert prices is b is c\n" + RELATIVE
EITHER = "try: from .prices import N\nexcept ImportError: from prices import N" + SKILL
APP = "src/shop/app.py"
CASES = {
    "relative": (shop(RELATIVE), APP, "app shop.app"),
    "absolute": (shop(ABSOLUTE), f"{APP}:hi", "app shop.app"),
    "a neighbour": (shop(BESIDE), APP, "app shop.app"),
    "every name of a neighbour": (shop(ALL_WAYS), APP, "app shop.app"),
    "a neighbour imports it": (shop(BESIDE + "import back", back="from app import hi"), APP, "app shop.app"),
    "the package imports it": (shop(RELATIVE, __init__="from .app import hi"), APP, "app shop.app"),
    "the package is broken": (shop(BESIDE, __init__="import a_missing_library"), APP, "app app"),
    "a fallback": (shop(EITHER, __init__="import a_missing_library"), APP, "app app"),
    "a folder that imports it": (shop(RELATIVE, __init__="from .app import hi"), "src/shop", "shop shop.app"),
    "by name": (shop(RELATIVE), "shop.app", "app shop.app"),
    "by name and member": (shop(ABSOLUTE), "shop.app:hi", "app shop.app"),
    "by name through src": (shop(ABSOLUTE), "src.shop.app", "app src.shop.app"),
    "a script in src": ({"src/app.py": BESIDE, "src/prices.py": PRICES}, "app", "app app"),
    "a folder": (shop("", __init__=RELATIVE), "src/shop/", "shop shop"),
    "a package by name": (shop("", __init__=ABSOLUTE), "shop", "shop shop"),
    "its __init__": (shop("", __init__=RELATIVE), "src/shop/__init__.py", "__init__ shop"),
    "a path with dots": (shop(RELATIVE), "src/shop/../shop/app.py", "app shop.app"),
    "a file with dots": (SHOP | {"src/shop/a.b.py": RELATIVE}, "src/shop/a.b.py", "b shop.a_b_"),
    "nested": (SHOP | package("src/shop/api", BESIDE), "src/shop/api/app.py", "app shop.api.app"),
    "nested with a gap": (
        SHOP | {"src/shop/api/app.py": "from ..prices import N" + SKILL},
        "src/shop/api/app.py",
        "app shop.api.app",
    ),
    "no __init__": ({APP: RELATIVE, "src/shop/prices.py": PRICES}, APP, "app shop.app"),
    "no __init__, absolute": ({APP: ABSOLUTE, "src/shop/prices.py": PRICES}, APP, "app shop.app"),
    "no __init__, a script": ({APP: BESIDE, "src/shop/prices.py": PRICES}, APP, "app app"),
    "stray __init__ files": (shop(RELATIVE) | {"src/__init__.py": "1/0"}, APP, "app shop.app"),
    "in the working folder": (package(".", BESIDE), "app", "app app"),
    "a loaded name": (package("json", "from json import dumps\n" + RELATIVE), "json/app.py", "app json_.app"),
    "a loaded name, by name": (package("json", RELATIVE), "json.app", "app json_.app"),
    "a library's name": (package("a/wave", "from wave import open\n" + BESIDE), "a/wave/app.py", "app app"),
    "a neighbour with a library's name": (
        shop("from wave import open\n" + RELATIVE, wave="1/0"),
        APP,
        "app shop.app",
    ),
    "its package's name": (package("shop", ABSOLUTE, "shop"), "shop/shop.py", "shop shop.shop"),
    "a script with its package's name": (
        package("shop", BESIDE + "from shop import hi", "shop"),
        "shop/shop.py",
        "shop shop",
    ),
    "an installed copy": (
        shop(ABSOLUTE) | package("installed/shop", "") | {"installed/shop/prices.py": "N = 0"},
        APP,
        "app shop.app",
    ),
    "a link to the file": (shop(RELATIVE) | {"main.py": f"-> {APP}"}, "main.py", "main shop.app"),
    "a link to the folder": (shop(ABSOLUTE) | {"now": "-> src/shop"}, "now/app.py", "app shop.app"),
    "a link to a script": (
        {"kept/app.py": BESIDE, "app.py": "-> kept/app.py", "prices.py": PRICES},
        "app.py",
        "app app",
    ),
}


@pytest.mark.parametrize(("files", "target", "names"), CASES.values(), ids=CASES)
def test_a_target_is_imported_once_under_its_name(tmp_path, files, target, names):
    write(tmp_path, files)
    done = run(tmp_path, sys.executable, "-P", "-c", LOAD, target)
    expected = ["loaded prices", f"loaded {names.split()[1]}", f"{names} 3"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_a_target_from_inside_its_package(tmp_path):
    write(tmp_path, SHOP | {"src/shop/api/__init__.py": "", "src/shop/api/app.py": RELATIVE})
    write(tmp_path, {"src/shop/api/prices.py": "from ..prices import N"})
    done = run(tmp_path / "src/shop/api", sys.executable, "-c", LOAD, "app")
    assert done.stdout.endswith("app shop.api.app 3\n"), done.stderr


@pytest.mark.parametrize(
    ("files", "target", "words"),
    [
        ({APP: ""}, "src/shop", "has no __init__.py. Name the file"),
        (shop(RELATIVE), "shop.ap", "no module 'shop.ap'"),
        (shop(RELATIVE, __init__="import a_missing_library"), APP, "No module named 'a_missing_library'"),
        (shop("from .gone import N"), "shop.app", "No module named 'shop.gone'"),
    ],
)
def test_a_target_that_fails_says_why(tmp_path, files, target, words):
    write(tmp_path, files)
    assert words in run(tmp_path, sys.executable, "-c", LOAD, target).stderr.splitlines()[-1]


def test_a_spawned_process_finds_the_module(tmp_path):
    write(tmp_path, shop(ABSOLUTE))
    spawn = "import multiprocessing as m\nwith m.get_context('spawn').Pool(1) as pool:\n"
    spawn += "    print('child', pool.apply(agent.offered[0].function))"
    done = run(tmp_path, sys.executable, "-c", LOAD + spawn, APP)
    assert "child shop.app 3" in done.stdout, done.stderr


def test_workers_export_and_mcp_load_a_package(tmp_path):
    write(tmp_path, shop(RELATIVE))
    server = ServerProcess(["run", APP, "--workers", 2, "--no-tls", *FREE_PORTS], tmp_path)
    try:
        assert httpx.post(f"{server.ready().addresses.http}/app/hi").json() == "shop.app 3"
    finally:
        server.kill()
    done = run(tmp_path, *COMMAND, "export", "shop.app", "site", "--public-url", "https://example.com")
    assert (tmp_path / "site/app/agent.json").is_file(), done.stderr
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
    done = run(tmp_path, *COMMAND, "mcp", APP, input=line + "\n")
    assert json.loads(done.stdout)["result"]["serverInfo"]["name"] == "app", done.stderr


PAYING = """
import collections, dataclasses
from agentserve import Context, skill
try: from .prices import Price
except ImportError: from prices import Price

@dataclasses.dataclass
class Receipt:
    price: Price

class Declined(Exception): pass

def none(): return 0

def make():
    @dataclasses.dataclass
    class Local:
        n: int
    return Local

Local = make()

def once(name, value):
    open(name, "x").close()
    if isinstance(value, Exception):
        raise value
    return value

@skill(task=True, resume=True)
async def pay(ctx: Context) -> list:
    values = Receipt(Price(3)), Local(1), collections.defaultdict(none)
    receipt, local, counts = await ctx.step("buy", lambda: once("bought", values))
    try:
        await ctx.step("card", lambda: once("declined", Declined()))
    except Declined:
        await ctx.ask("Go on?", bool)
    return [__name__, receipt == Receipt(Price(3)), local == Local(1), counts["a"]]
"""
# As the released version imported any file.
AS_SCRIPT = """
import sys, pathlib
from agentserve.cli import main
from agentserve.server import importing, targets
def as_script(path):
    sys.path.insert(0, str(path.parent))
    return importing._execute(importing._free_name(path.stem, path), path)
targets.import_file = as_script
main()
"""


@pytest.mark.parametrize(("folder", "file"), [("shop", "app"), ("app", "app"), ("shop", "json")])
async def test_a_task_begun_by_a_script_resumes_in_its_package(tmp_path, folder, file):
    price = "import typing\nclass Price(typing.NamedTuple):\n    n: int"
    write(tmp_path, package(f"src/{folder}", PAYING, file) | {f"src/{folder}/prices.py": price})
    arguments = ["run", f"src/{folder}/{file}.py", "--no-tls", "--mqtt", "off", *FREE_PORTS]

    async def reaches(*states):
        task = (await http.get(f"{server.addresses.http}/tasks/{task_id}")).json()
        return task["status"] in states and task

    async with httpx.AsyncClient(timeout=60) as http:
        server = ServerProcess(arguments, tmp_path, command=[sys.executable, "-c", AS_SCRIPT])
        try:
            task_id = (await http.post(f"{server.ready().addresses.http}/{file}/pay")).json()["id"]
            await until(lambda: reaches("input-required"))
            server.stop(signal.SIGTERM)
            server = ServerProcess(arguments, tmp_path)
            answer = f"{server.ready().addresses.http}/tasks/{task_id}/answer"
            (await http.post(answer, json={"question": "q1", "data": True})).raise_for_status()
            task = await until(lambda: reaches("succeeded", "failed"))
        finally:
            server.kill()
    assert task.get("result") == [f"{folder}.{file}", True, True, 0], task
