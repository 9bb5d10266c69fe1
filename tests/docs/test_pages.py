"""The manual is held to the product."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from agentserve import Server
from agentserve.server.settings.model import Settings, flag_of
from tests.support import tutorial
from tests.support.manual import PAGES, agents_of, blocks, name_of, prose
from tests.support.processes import ROOT
from tests.support.reader import RUNNABLE

BLOCKS = [block for page in PAGES for block in blocks(page)]
DATA = ("text", "json")
# Programs that only `scripts/test --all` installs, servers in a process of their own, and other stores.
SLOW = re.compile(r"grpcurl |GRPCURL|schemathesis |agentserve (dev|registry) |OTEL_|postgresql://|redis://")
# What a page writes for a service that the reader has, and the fixture that gives ours.
STORES = {
    "postgresql://USER:PASSWORD@HOST/DATABASE": "postgres_store_url",
    "redis://localhost:6379/0": "redis_store_url",
}
OWN_BROKER = "--mqtt mqtt://127.0.0.1:1883"


def followed(page):
    return [one for one in blocks(page) if one.noted("file:") or (one.language in RUNNABLE and not one.note)]


def with_marks(page):
    slow = any(SLOW.search(block.code) for block in followed(page))
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if followed(page)])
async def test_a_page_can_be_followed(page, reader, request):
    code = "".join(block.code for block in followed(page))
    reader.stand_ins |= {url: request.getfixturevalue(name) for url, name in STORES.items() if url in code}
    if OWN_BROKER in code:
        reader.stand_ins["1883"] = str(urlsplit(request.getfixturevalue("mosquitto").url).port)
    if "localhost:4318" in code:
        reader.stand_ins["4318"] = str(request.getfixturevalue("collector").server_port)
    for block in followed(page):
        await reader.follow(block)
    await reader.close()  # before its broker goes
    for module in reader.modules:
        for agent in agents_of(module):
            assert list(Server(agent).catalog.skills())


def uncalled(code):
    """Functions that are neither run as `main` or a test, nor marked as skills, nor used by another."""
    tree = ast.parse(code)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | {"main"}
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return [
        one.name for one in functions if not (one.decorator_list or one.name in used or "test_" in one.name)
    ]


def why_nothing_runs(block):
    if test := block.noted("tested in"):
        takes = rf'examples\(\s*"[^"]*{re.escape(block.page.name)}", __file__'
        if not ((ROOT / test).is_file() and re.search(takes, (ROOT / test).read_text())):
            return f'{test} does not take it with examples("{name_of(block.page)}", __file__)'
    elif reason := block.noted("not run:"):
        if len(reason.split()) < 3:
            return "it gives no reason"
    elif not block.noted("file:"):
        if block.note:
            return "its comment is none of `file:`, `tested in` and `not run:`"
        if block.language not in (*RUNNABLE, *DATA):
            return f"no test runs ```{block.language}"
        if block.language == "text" and re.search(r"(?m)^(\$ )?(agentserve|curl|pip|python3?) ", block.code):
            return "it has commands, so it is no ```text"
        if block.language == "python" and (names := uncalled(block.code)):
            return f"nothing calls {names}"
    return None


def test_every_example_is_run_or_says_why_not():
    assert [f"{block}: {why}" for block in BLOCKS if (why := why_nothing_runs(block))] == []
    assert [name_of(page) for page in PAGES if "```" in prose(page)] == []


def test_the_json_examples_are_json():
    shown = [block for block in BLOCKS if block.language == "json"]
    assert shown and all(json.loads(block.code) for block in shown)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_examples_pass_strict_mypy(tmp_path):
    """In one run, with the project's own settings, so that it shares the cache of `scripts/check`."""
    tutorial.save_files(tmp_path)
    for block in BLOCKS:
        if block.language == "python" and not block.noted("not run:"):
            # An example may import a file that its page has saved.
            page = re.sub(r"\W", "_", name_of(block.page))
            saved = [one for one in blocks(block.page) if (one.noted("file:") or "").endswith(".py")]
            code = block.code
            for one in sorted(saved, key=lambda one: (one.line > block.line, -one.line)):
                stem = Path(one.noted("file:")).stem
                code = re.sub(rf"(?m)^from {stem} import", f"from {page}_{one.line} import", code)
            (tmp_path / f"{page}_{block.line}.py").write_text(code)
    done = subprocess.run([sys.executable, "-m", "mypy", tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ], f"{path}#{anchor}"


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [
        name for name in Settings.model_fields if not re.search(rf"{flag_of(name)}(?![\w-])", manual)
    ] == []


def test_every_flag_that_the_reference_names_exists():
    flags = set(re.findall(r"--[\w-]+", (ROOT / "tests/surface/surface.txt").read_text()))
    of_other_programs = {"--appendonly", "--stay", "--model"}
    pages = [page for page in ROOT.glob("docs/**/*.md") if page.name != "performance.md"]
    named = {flag for page in pages for flag in re.findall(r"`(--[\w-]+)", prose(page))}
    assert named - flags - of_other_programs == set()


def test_the_defaults_in_tables_of_flags_are_the_real_ones():
    defaults = {flag_of(name): field.default for name, field in Settings.model_fields.items()}
    units = {"day": 86400, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    tables = [
        table for page in PAGES for table in re.findall(r"(?ms)^\| \w+ \| Default \|.*?^$", prose(page))
    ]
    rows = re.findall(
        rf"(?m)^\| `(--[\w-]+)[^|]*\| `?([\d,]+)(?![\d.]) ?({'|'.join(units)})?", "".join(tables)
    )
    shown = {flag: int(number.replace(",", "")) * units.get(unit, 1) for flag, number, unit in rows}
    shown.pop("--unix-mode")  # in octal
    assert len(shown) > 40
    assert shown == {flag: defaults[flag] for flag in shown}


def test_the_tests_that_the_manual_names_exist():
    named = {
        match
        for page in PAGES
        for match in re.findall(r"(tests/[\w/]+\.py)::(?:\w+::)?(\w+)", page.read_text())
    }
    paths = {path for page in PAGES for path in re.findall(r"\btests/[\w/]+(?:\.py)?", page.read_text())}
    assert [path for path in paths if not list(ROOT.glob(f"{path}*"))] == ["tests/x/test_y.py"]  # an example
    assert [
        f"{path}::{name}" for path, name in sorted(named) if f"def {name}(" not in (ROOT / path).read_text()
    ] == []


def test_the_contents_lead_to_every_page():
    contents = (ROOT / "docs/index.md").read_text()
    names = [name_of(page) for page in ROOT.glob("docs/**/*.md")]
    assert [name for name in names if f"]({name})" not in contents] == ["index.md"]


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [
        name for name in named if not ((ROOT / name).exists() or (ROOT / "agentserve" / name).exists())
    ] == []
