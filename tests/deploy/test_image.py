"""The Dockerfiles, built and run by buildah, which needs root but no Docker engine and no image registry."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.support import manual, tutorial
from tests.support.processes import COMMAND, FREE_PORTS, ROOT, ServerProcess

TRUST = Path("/etc/ssl/certs/ca-certificates.crt")
ENV = {**os.environ, "BUILDAH_ISOLATION": "chroot", "BUILDAH_FORMAT": "docker"}


@pytest.fixture
def debian():
    """A base with Python that trusts what this machine trusts, kept between runs."""
    root = ROOT / ".tools/debian"
    if not root.exists():
        draft = root.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        packages = "--include=python3,python3-venv,ca-certificates"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", draft], check=True)
        shutil.rmtree(draft / "var/cache/apt/archives")
        draft.rename(root)
    shutil.copy(TRUST, root / TRUST.relative_to("/"))
    return root


class Buildah:
    def __init__(self, storage):
        self.command = ["buildah", "--root", storage / "root", "--runroot", storage / "run"]
        self.command += ["--storage-driver", "vfs"]

    def __call__(self, *arguments):
        done = subprocess.run([*self.command, *arguments], env=ENV, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


@pytest.fixture
def buildah(tmp_path):
    yield Buildah(tmp_path / "storage")
    shutil.rmtree(tmp_path / "storage", ignore_errors=True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_our_image_and_a_new_projects_answer_and_stop_cleanly(buildah, debian, tmp_path):
    """One test, so that they share a base and wheels however the tests are dealt out."""
    project = tmp_path / "App#"
    subprocess.run([*COMMAND, "init", project], cwd=ROOT, umask=0o077, check=True)
    tutorial.save_files(project)
    (wheels := tmp_path / "wheels").mkdir()
    mount = f"--volume={wheels}:/wheels"
    make_base(buildah, debian, mount)
    build = ["build", "--pull-never", "--network=host", mount, "--build-arg=BASE=localhost/base"]
    build_on_our_image(buildah, build, tmp_path / "on-top")
    buildah(*build, "-t", "new", project)
    follow_the_tutorial(buildah, project)


def build_on_our_image(buildah, build, folder):
    """buildah takes the flags of the page's `docker build`, and the variables of its `docker run`."""
    building, dockerfile, starting = manual.examples("containers.md", __file__)
    buildah(*build, *building.split()[2:-1], ROOT)
    folder.mkdir()
    (folder / "Dockerfile").write_text(dockerfile)
    (folder / "requirements.txt").write_text("redis\n")
    (folder / "app.py").write_text(
        "import redis\n" + (ROOT / "examples/hello.py").read_text().replace("Hello", "Hi")
    )
    buildah(*build, "-t", "on-top", folder)
    flags = [f"--env={variable}" for variable in re.findall(r"-e (\S+)", starting)]
    for name, greeting in {starting.split()[-1]: "Hello, Ada!", "on-top": "Hi, Ada!"}.items():
        with serving(buildah, name, folder, *flags) as url:
            assert httpx2.post(f"{url}/app/hello", json={"name": "Ada"}, trust_env=False).json() == greeting


def follow_the_tutorial(buildah, project):
    """buildah takes the variables and the mounted file of its `docker run`."""

    def shell(command, **env):
        options = {"cwd": project, "env": os.environ | env, "capture_output": True, "text": True}
        return subprocess.run(command, shell=True, check=True, **options).stdout.strip()

    starting, calling = manual.examples("tutorial.md", __file__)
    key = shell(f"{shlex.join(COMMAND)} keys create ada", PYTHONPATH=str(ROOT))
    shell(starting.splitlines()[0].removeprefix("$ "))
    flags = [f"--env={variable}" for variable in re.findall(r"-e (\S+)", starting)]
    flags += [f"--volume={project}{mount}" for mount in re.findall(r'-v "\$PWD(\S+)"', starting)]
    command, printed = calling.removeprefix("$ ").splitlines()
    with serving(buildah, "new", project, *flags) as url:
        assert printed.strip(".") in shell(command.replace("http://127.0.0.1:8443", url), KEY=key)


def make_base(buildah, debian, mount):
    """Its pip installs only what is downloaded here."""
    base = buildah("from", "scratch")
    buildah("copy", base, debian, "/")
    buildah("config", "--env", f"PIP_CERT={TRUST}", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = declared["project"]["optional-dependencies"]
    needed = [*declared["project"]["dependencies"], *extras["postgres"], *extras["redis"]]
    needed += [*declared["build-system"]["requires"], "hatchling"]
    (pip,) = debian.glob("usr/share/python-wheels/pip-*.whl")
    download = ["python3", f"/{pip.relative_to(debian)}/pip", "download", "--no-cache-dir", "--dest=/wheels"]
    buildah("run", "--network=host", mount, base, "--", *download, *needed)
    buildah("config", "--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/wheels", "--env=PIP_COMPILE=0", base)
    buildah("commit", "--rm", base, "localhost/base")


@contextlib.contextmanager
def serving(buildah, name, folder, *flags):
    """Gives the URL of a container, and then checks its health, its user and how it stops."""
    image = json.loads(buildah("inspect", "--type", "image", name))["Docker"]["config"]
    assert list(image["Volumes"]) == ["/state"]

    container = buildah("from", "--pull-never", name)
    # It shares this machine's network, so it is kept to loopback.
    inside = ["run", "--network", "host", "--env", "AGENTSERVE_HOST=127.0.0.1", *flags, container, "--"]
    arguments = [*inside, *image["Entrypoint"], *image["Cmd"], *FREE_PORTS]
    server = ServerProcess(arguments, folder, ENV, buildah.command)
    try:
        yield server.ready().addresses.http
        assert buildah(*inside, *image["Healthcheck"]["Test"][1:]) == "ok"
        family = psutil.Process(server.process.pid).children(recursive=True)
        # buildah's own helpers carry the same arguments.
        (process,) = [member for member in family if "python" in member.exe()]
        assert process.uids().effective == 10001
        process.terminate()
        assert server.process.wait(60) == 0, server.stderr
    finally:
        server.kill()
