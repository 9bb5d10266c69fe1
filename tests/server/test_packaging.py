"""What is imported. tests/docs/test_tutorial.py installs the package, from a wheel and from git."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT
from tests.support.wires.http import http_client


def test_defining_skills_imports_no_network_library():
    program = "import sys; from agentserve import Agent, Context, skill; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert not {"starlette", "uvicorn", "grpc", "httpx2", "cryptography"} & set(loaded.stdout.split())


async def test_a_server_loads_no_library_of_a_feature_that_is_off(run, tmp_path):
    (tmp_path / "loaded.py").write_text(
        "import sys\nfrom agentserve import skill\n\n"
        "@skill\ndef loaded() -> list[str]:\n    return list(sys.modules)\n\n"
        "@skill\ndef runner() -> str:\n    from uvicorn import run\n    return run.__module__\n"
    )
    server = run("loaded", "--no-tls", "--no-grpc", "--mqtt", "off").ready()
    async with http_client(server) as http:
        loaded = set((await http.post("/loaded/loaded", json={})).json())
        assert (await http.post("/loaded/runner", json={})).json() == "uvicorn.main"
    assert "uvicorn" in loaded
    assert not loaded & {"click", "watchfiles"}
    assert not loaded & {"cryptography", "jwt", "grpc", "aiomqtt", "redis", "docket", "limits", "numpy"}


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_a_replicas_heartbeat_process_does_not_load_pydantic(store):
    program = f"import sys, agentserve.storage.{store}.heartbeat; sys.exit('pydantic_core' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
