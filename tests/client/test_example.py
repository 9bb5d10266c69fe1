from tests.support.fixtures.client import address_of
from tests.support.processes import ROOT

EXAMPLE = ROOT / "examples/two_servers"


async def test_one_agent_calls_another_across_two_servers(run, shell):
    editor = run(EXAMPLE / "editor.py", "--no-grpc").ready()
    flags = ["--no-grpc", "--ca", ".agentserve/ca.pem", "--allow-networks", "127.0.0.0/8"]
    writer = run(EXAMPLE / "writer.py", *flags, env={"EDITOR_URI": address_of(editor, "editor")}).ready()
    command = [
        "call",
        address_of(writer, "writer"),
        "topic=interoperability",
        "--meta",
        "baggage=session.id=7",
    ]
    done = await shell(*command)
    assert done.err == "[1/2] polished\n"
    assert done.value == {
        "text": "Much can be said of interoperability.",
        "remarks": ["'interoperability' is long (session 7)"],
    }
    assert editor.stop() == 0
    failed = await shell(*command)
    assert (failed.code, "502 bad-gateway" in failed.err) == (1, True), writer.stderr
