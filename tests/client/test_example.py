import json
import subprocess

from tests.support.fixtures.client import address_of
from tests.support.processes import COMMAND, ROOT

EXAMPLE = ROOT / "examples/two_servers"


def test_one_agent_calls_another_across_two_servers(run):
    editor = run(EXAMPLE / "editor.py").ready()
    flags = ["--ca", ".agentserve/ca.pem", "--allow-networks", "127.0.0.0/8"]
    writer = run(EXAMPLE / "writer.py", *flags, env={"EDITOR_URI": address_of(editor, "editor")}).ready()
    command = [
        *COMMAND,
        "call",
        address_of(writer, "writer"),
        "topic=interoperability",
        "--meta",
        "baggage=session.id=7",
    ]

    def call():
        return subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    done = call()
    assert (done.returncode, done.stderr) == (0, "[1/2] polished\n")
    assert json.loads(done.stdout) == {
        "text": "Much can be said of interoperability.",
        "remarks": ["'interoperability' is long (session 7)"],
    }
    assert editor.stop() == 0
    failed = call()
    assert (failed.returncode, "502 bad-gateway" in failed.stderr) == (1, True), writer.stderr
