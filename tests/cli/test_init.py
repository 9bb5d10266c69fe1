"""`agentserve init`. tests/docs/test_tutorial.py installs such a project, and tests/deploy builds its image."""

import os
import re
import runpy
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from agentserve.cli import project
from agentserve.testing import TestClient
from tests.support.processes import ROOT


async def test_the_new_project_s_test_passes_on_its_own_copy(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (await shell("init")).code == 0
    (wheel,) = tmp_path.glob("vendor/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "agentserve/console/static/index.html" in archive.namelist()
        assert not [name for name in archive.namelist() if name.endswith(".pyc")]
        archive.extractall(tmp_path / "site")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "test_app.py"], env=env, capture_output=True, text=True
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    "name",
    [
        "agentserve",
        "pydantic",
        "tasks",
        "v1",
        "2",
        "Café Menü",
        "商店",
        'a"b\\{c}',
        "C# 100%",
        ".x",
        "-",
        "x" * 250,
        "\udcff\n",
    ],
    ids=ascii,
)
async def test_any_folder_name_gives_a_valid_project(shell, tmp_path, monkeypatch, name):
    monkeypatch.setattr(project, "_as_wheel", lambda installed: b"")  # the same for every name, and slow
    folder = tmp_path / "new" / name
    made = await shell("init", folder)
    assert (made.code, f"PROJECT_URI={folder.as_uri()} " in made.out) == (0, bool(set(name) & set("#{\n")))
    declared = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    taken = {"agentserve", *(Requirement(line).name for line in ours["dependencies"])}
    assert canonicalize_name(declared["name"], validate=True) not in taken
    (requirement,) = (Requirement(re.sub(r"\{.*\}/", "file:", line)) for line in declared["dependencies"])
    assert (folder / requirement.url.removeprefix("file:")).is_file()
    assert requirement.extras <= ours["optional-dependencies"].keys()
    async with TestClient(runpy.run_path(str(folder / "app.py"))["agent"]) as client:
        assert await client.call("hello", {"name": "Ada"}) == "Hello, Ada!"


async def test_nothing_is_replaced(shell, tmp_path):
    folder = tmp_path / "shop"
    folder.mkdir()
    (folder / "app.py").write_text("mine")
    (folder / "Dockerfile").symlink_to("nowhere")
    refused = await shell("init", folder)
    assert (refused.code, sorted(os.listdir(folder))) == (1, ["Dockerfile", "app.py"])
    assert "already has app.py, Dockerfile" in refused.err

    (folder / "Dockerfile").unlink()
    (folder / "app.py").rename(folder / ".gitignore")
    (folder / "vendor").touch()
    failed = await shell("init", folder)
    assert (failed.code, sorted(os.listdir(folder))) == (1, [".gitignore", "vendor"])
    assert "cannot be written" in failed.err

    (folder / "vendor").unlink()
    assert ".gitignore (yours is kept" in (await shell("init", folder)).out
    assert (folder / ".gitignore").read_text() == "mine"
