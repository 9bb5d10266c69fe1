"""agent-uri, the draft's reference client, from PyPI."""

import asyncio
import json
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.draft01 import planner
from tests.support.environments import python_with


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_agent_uri_resolves_and_calls_over_https_and_websocket(serve, tmp_path):
    python = await asyncio.to_thread(python_with, "agent-uri==0.3.0")
    server = await serve(planner())
    command = [
        python,
        Path(__file__).with_name("reference_client.py"),
        str(urlsplit(server.addresses.http).port),
    ]
    trust = dict.fromkeys(("REQUESTS_CA_BUNDLE", "WEBSOCKET_CLIENT_CA_BUNDLE"), server.ca)
    ran = await asyncio.to_thread(
        subprocess.run,
        command,
        env=trust | {"HOME": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    trip = {"city": "Oslo", "stops": ["a", "b"], "cheap": True, "session": None}
    assert json.loads(ran.stdout) == {
        "valid": True,
        "capability": ["plan", "medium"],
        "root": "planner",
        "resolved": trip,
        "from the root": trip,
        "explicit": trip,
        "no parameters": "Rio",
        "query": "Paris",
        "session": "s1",
        "declared": ["s1", "s1"],
        "task": ["pollInterval", "taskId"],
        "https stream": [0, 1, 2, None],
        "https error": "[5005] HTTP 409 error: Sold out: No seats are left.",
        "wss": trip,
        "wss session": "s2",
        "wss error": "[5005] WebSocket error: No seats are left. (code: -32000)",
        "wss stream": [0, 1, 2],
    }
