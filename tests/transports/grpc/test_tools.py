"""The stub generator."""

import shutil
import subprocess
import sys

from tests.support.processes import ROOT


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
