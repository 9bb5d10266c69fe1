import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()
ENV = {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def block(kind):
    return re.search(rf"^```{kind}\n(.*?)^```", PAGE, re.M | re.S)[1]


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "app.py").write_text(block("python"))
    (tmp_path / "test_app.py").write_text(block("python fragment"))

    def execute(command, **env):
        options = {"cwd": tmp_path, "env": os.environ | ENV | env, "stdin": subprocess.DEVNULL, "text": True}
        done = subprocess.run(["bash", "-ec", command], capture_output=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return execute


def test_its_calls(shell, run):
    run("app", "--no-tls").ready()
    measures, *rest = [shell(command) for command in block("sh").splitlines()]
    assert json.loads(measures) == {"words": 3, "longest": "sentence"}
    assert rest == ['"One"\n"Two"\n', '"[ HELLO THERE ]"\n']


def test_its_tests(shell):
    assert "1 passed" in shell("pytest -q -p no:cacheprovider")


def test_its_api_key(shell, run):
    key = shell("agentserve keys create ada --scope revise").strip()
    address = (
        run("app", "--api-keys", "api-keys.json")
        .ready()
        .addresses.http.replace("https://127.0.0.1", "agent://localhost")
    )
    assert (
        json.loads(shell(f"agentserve call {address}/editor/measure text=hello --token {key}"))["words"] == 1
    )


KEEPS_ITS_TYPE = """
from typing import assert_type

from agentserve import JWT, Agent, Client, Context, skill
from app import Measures, measure, write_draft

guarded = Agent("guarded", auth=JWT(issuer="https://auth.example.com", audience="guarded"))


@skill
def bare(name: str) -> int:
    return len(name)


@guarded.skill(scopes=["read"])
async def with_options(ctx: Context) -> None:
    assert_type(await ctx.ask("How many?", int), int)
    assert_type(await ctx.step("draft", write_draft, "text"), str)
    async with Client() as client:
        assert_type(await client.call("agent://example.com/a/b", returns=Measures), Measures)


assert_type(bare("x"), int)
assert_type(measure("x"), Measures)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "checker",
    ["mypy --strict app.py types_kept.py", f"pyright --pythonpath {sys.executable}"],
    ids=["mypy", "pyright"],
)
def test_user_code_passes_strict_type_checks(shell, tmp_path, checker):
    (tmp_path / "types_kept.py").write_text(KEEPS_ITS_TYPE)
    settings = {"typeCheckingMode": "strict", "include": ["app.py", "types_kept.py"]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    assert re.search("Success: no issues|0 errors", shell(checker, PYRIGHT_PYTHON_IGNORE_WARNINGS="1"))
