"""The Dockerfile, built and run by buildah, which needs root but no Docker engine and no image registry."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.support.processes import FREE_PORTS, ROOT, ServerProcess

TRUST = Path("/etc/ssl/certs/ca-certificates.crt")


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


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_image_answers_and_stops_cleanly(debian, tmp_path):
    storage = tmp_path / "storage"
    command = ["buildah", "--root", storage / "root", "--runroot", storage / "run", "--storage-driver", "vfs"]
    env = {**os.environ, "BUILDAH_ISOLATION": "chroot", "BUILDAH_FORMAT": "docker"}

    def buildah(*arguments):
        done = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    scratch = buildah("from", "scratch")
    buildah("copy", scratch, debian, "/")
    buildah("config", "--env", f"PIP_CERT={TRUST}", "--env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", scratch)
    buildah("commit", "--rm", scratch, "localhost/base")
    buildah(
        "build",
        "--pull-never",
        "--network",
        "host",
        "--build-arg",
        "BASE=localhost/base",
        "-t",
        "agent",
        ROOT,
    )
    image = json.loads(buildah("inspect", "--type", "image", "agent"))["Docker"]["config"]
    assert list(image["Volumes"]) == ["/state"]

    container = buildah("from", "--pull-never", "agent")
    # It shares this machine's network, so it is kept to loopback.
    inside = ["run", "--network", "host", "--env", "AGENTSERVE_HOST=127.0.0.1", container, "--"]
    arguments = [*inside, *image["Entrypoint"], *image["Cmd"], *FREE_PORTS, "--no-tls"]
    server = ServerProcess(arguments, tmp_path, env, command)
    try:
        server.ready()
        reply = httpx2.post(f"{server.addresses.http}/app/hello", json={"name": "Ada"}, trust_env=False)
        assert reply.json() == "Hello, Ada!"
        assert buildah(*inside, *image["Healthcheck"]["Test"][1:]) == "ok"
        family = psutil.Process(server.process.pid).children(recursive=True)
        # buildah's own helpers carry the same arguments.
        (process,) = [member for member in family if "python" in member.exe()]
        assert process.uids().effective == 10001
        process.terminate()
        assert server.process.wait(60) == 0, server.stderr
    finally:
        server.kill()
        shutil.rmtree(storage, ignore_errors=True)
