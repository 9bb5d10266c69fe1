"""The page on workflows runs its example, as it is written there."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ROOT

KEYS, CALLS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/workflows.md").read_text(), re.M | re.S)
EXAMPLE = ROOT / "examples/refunds.py"
ENV = {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def test_a_refund_with_a_restart_in_the_middle(run, tmp_path):
    def shell(*lines):
        script = "\n".join(
            ["set -o pipefail; touch saved; . ./saved", *lines, "declare -p ANN MEG BANK > saved"]
        )
        done = subprocess.run(
            ["bash", "-ec", script + "\n[ -z $TASK ] || declare -p TASK >> saved"],
            cwd=tmp_path,
            env=os.environ | ENV,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def serve():
        server = run(EXAMPLE, *flags).ready()
        return server, address.replace("8443", server.addresses.http.rpartition(":")[2])

    (*keys, serving), (address, *calls) = KEYS.splitlines(), CALLS.splitlines()
    target, *flags = serving.removeprefix("agentserve run ").removesuffix(" &").split()
    assert (ROOT / target, len(EXAMPLE.read_text().splitlines()) < 60) == (EXAMPLE, True)
    shell(*keys)
    server, shop = serve()
    assert "Refund A-17?" in shell(shop, *calls[:2])
    assert server.stop() == 0
    printed = shell(serve()[1], *calls[2:])
    assert '"Refunded 1250 cents"' in printed and "pay back" in printed
