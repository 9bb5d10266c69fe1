"""`scripts/docs`, in this environment instead of one that it installs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import agentserve
from agentserve import messages, testing
from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def build(folder):
    scripts = shutil.copytree(ROOT / "scripts", folder / "scripts")
    with (scripts / "setup.sh").open("a") as setup:
        setup.write("environment() { :; }\n")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run([scripts / "docs"], env=env, capture_output=True, text=True)


def test_the_site_has_every_page_and_name_and_loads_nothing_from_elsewhere(tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    done = build(tmp_path)
    assert done.returncode == 0, done.stderr
    site = tmp_path / "build/site"

    sidebar = (
        (site / "tutorial.html").read_text().partition('class="sidebar-tree"')[2].partition("</aside>")[0]
    )
    assert re.findall(r'caption-text">([^<]*)', sidebar)[:3] == ["Tutorial", "Guides", "Reference"]
    pages = {str(page.relative_to(ROOT / "docs").with_suffix("")) for page in ROOT.glob("docs/**/*.md")}
    assert pages - set(re.findall(r'href="(.*?)\.html"', sidebar)) == {"index", "tutorial"}

    api = (site / "api.html").read_text()
    documented = set(re.findall(r'id="agentserve\.(?:messages\.|testing\.)?([\w.]+)"', api))
    assert {*agentserve.__all__, *messages.__all__, *testing.__all__, "Context.step"} <= documented
    assert "Server.runtime" not in documented
    assert "Add a skill to this agent" in api
    assert re.findall(r"~(?:typing|agentserve)\S*|InitVar|_Pydantic", api) == []

    loads = r"""<(?:script|link|img|iframe)[^>]*(?:src|href)="(?:https?:)?//|(?:url\(|@import )["']?(?:https?:)?//"""
    assert [
        file.name
        for file in [*site.rglob("*.html"), *site.rglob("*.css")]
        if re.search(loads, file.read_text())
    ] == []


def test_a_broken_link_fails_it(tmp_path):
    (docs := tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/conf.py", docs)
    (docs / "index.md").write_text("# Home\n\n[a](gone.md), [b](index.md#nowhere), [c](../lost.py)\n")
    done = build(tmp_path)
    assert done.returncode == 1
    assert [name for name in ("gone", "nowhere", "lost.py") if name not in done.stderr] == []


def test_the_picture_of_the_console_can_be_made_again(tmp_path):
    subprocess.run([sys.executable, ROOT / "docs/screenshot.py", tmp_path / "new.png"], check=True)
    with Image.open(tmp_path / "new.png") as new, Image.open(ROOT / "docs/console.png") as shown:
        assert new.size == shown.size
