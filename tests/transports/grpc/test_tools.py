"""The commands in docs/grpc.md, and the stub generator."""

import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.support.processes import ROOT


@pytest.mark.slow
def test_the_grpcurl_commands_in_the_docs(run, tmp_path):
    page = (ROOT / "docs/grpc.md").read_text()
    (tmp_path / "app.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    server = run("app").ready()
    commands = re.findall(r"^(grpcurl .*?)\n# (.*?)$", page, re.DOTALL | re.MULTILINE)
    assert len(commands) == page.count("\ngrpcurl ") > 0
    for command, expected in commands:
        command = command.replace("50051", str(urlsplit(server.addresses.grpc).port))
        done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert expected in done.stdout + done.stderr, command
        assert (done.returncode == 0) == ("not-found" not in expected), done.stderr
    assert server.stop() == 0
    assert "Traceback" not in server.stderr


def test_the_stub_check_fails_only_when_the_proto_has_changed(tmp_path):
    for folder in ("protos", "scripts", "agentserve/transports/grpc"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def stubs(*flags):
        return subprocess.run(
            [sys.executable, tmp_path / "scripts/stubs", *flags], capture_output=True, text=True
        )

    assert stubs("--check").returncode == 0
    with (tmp_path / "protos/agentserve/v1/agent.proto").open("a") as proto:
        proto.write("message Added {}\n")
    stale = stubs("--check")
    assert stale.returncode == 1 and "agent_pb2.py" in stale.stderr
    assert stubs().returncode == 0
    assert "class Added" in (tmp_path / "agentserve/transports/grpc/agent_pb2.pyi").read_text()
