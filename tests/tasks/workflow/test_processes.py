"""Replay across real processes, ended by SIGTERM or SIGKILL, on every store."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from urllib.parse import urlsplit

import pytest

from agentserve import Problem
from tests.support.interruptions import by_lane, shares
from tests.support.processes import ROOT
from tests.support.replay_app import WORDS, effects
from tests.support.waiting import until
from tests.support.workflows import Effect, generate

RELEASE = "4996d7c"
SIGNALS = pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)


class Deployment:
    def __init__(self, run, folder, store):
        self.folder = folder
        flags = ["--no-tls", "--no-grpc", "--no-unix", "--threads", 200, "--lease", 2, "--grace", 2]
        self._run = lambda *more: run(
            "tests.support.replay_app:agents", *flags, "--store", store, *more
        ).ready()

    async def start(self, client):
        self.client, self.server = client, await asyncio.to_thread(self._run)
        self.uri = f"agent+{self.server.addresses.http}"
        return self

    async def at_their_gates(self, runs):
        await until(lambda: all((self.folder / f"{run}.waits").exists() for run in runs), timeout=90)

    async def replace(self, ending):
        """With the gates open, and on the same port."""
        self.server.process.send_signal(ending)
        if ending == signal.SIGTERM:
            await until(self._refuses)
            (self.folder / "draining").touch()
        await asyncio.to_thread(self.server.process.wait, 60)
        for name in ("open", "draining"):
            (self.folder / name).touch()
        self.server = await asyncio.to_thread(self._run, "--port", urlsplit(self.server.addresses.http).port)

    async def _refuses(self):
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.server.addresses.http).port)
        except OSError:
            return True
        writer.close()


@pytest.fixture
async def deployment(run, tmp_path, store_url, make_client):
    return await Deployment(run, tmp_path, store_url).start(await make_client())


@SIGNALS
async def test_ordinary_code_has_its_effects_once(deployment, ending):
    cut = ["begin"] * (ending == signal.SIGKILL)
    expected = {
        "scratch": ("scratch", ["create", "use", "delete"], None),
        "pay": ("pay", ["invoice"], "invoice"),
        "slow": ("slow", [*cut, "begin", "end", "next"], None),
        "slow_sync": ("slow_sync", [*cut, "begin", "end", "next"], None),
        "parent": ("parent", ["book", "ship"], "shipped"),
        "keyed_parent": ("keyed_parent", ["book", "ship"], "shipped"),
        **dict.fromkeys(["basket", "array", "numpy"], ("subtotals", ["add", "add"], [3, 300])),
    }
    tasks = {
        run: await deployment.client.submit(f"{deployment.uri}/probe/{skill}", {"run": run})
        for run, (skill, _, _) in expected.items()
    }
    await deployment.at_their_gates(tasks)
    await deployment.replace(ending)
    results = {run: await task.result() for run, task in tasks.items()}
    assert {
        run: (expected[run][0], effects(run, deployment.folder), results[run]) for run in tasks
    } == expected


@SIGNALS
@pytest.mark.timeout(900)  # many runs of each workflow, which a busy machine stretches to minutes
async def test_generated_workflows_are_ended_after_each_statement(deployment, ending):
    async def follow(run, workflow, blocking, pause=None):
        (deployment.folder / f"{run}.json").write_text(json.dumps([workflow, pause]))
        skill, asked = "blocking_flow" if blocking else "flow", Counter()

        def answer(question):
            asked[text := question.text.partition(" #")[0]] += 1
            return f"{text}: {asked[text]}"

        task = await deployment.client.submit(f"{deployment.uri}/flows/{skill}", {"run": run})
        try:
            outcome = await task.result(on_ask=answer)
        except Problem as problem:
            outcome = str(problem)
        assert "internal" not in str(outcome)
        chunks = []
        async for kind, data, _ in task.watch():
            chunks = [] if kind == "restarted" else [*chunks, data] if kind == "chunk" else chunks
        done = [Effect(*each) for each in effects(run, deployment.folder)]
        return by_lane(done), shares(done), by_lane(chunks), asked, outcome

    straight, ended = {}, {}
    for seed, blocking in [(0, False), (1, False), (2, False), (3, True), (4, True)]:
        workflow = generate(seed, blocking)
        did = await follow(str(seed), workflow, blocking)
        # Only where no other step is running, since one that a kill cuts off would rightly run again.
        for path in effects(f"{seed}.alone", deployment.folder):
            straight[run := f"{seed}{path}"] = did
            ended[run] = asyncio.ensure_future(follow(run, workflow, blocking, path))
    assert len(ended) > 20
    await deployment.at_their_gates(ended)
    await deployment.replace(ending)
    assert {run: await following for run, following in ended.items()} == straight


READER = """
import json, sys
import agentserve
heard = []
with agentserve.SyncClient(allow_networks="127.0.0.0/8") as client:
    task = client.submit(sys.argv[1], {"run": "story"})
    for chunk in task.stream():
        heard.append(chunk)
        print(flush=True)
    print(json.dumps([agentserve.__file__, heard, task.result()]))
"""


@pytest.mark.parametrize("client", ["ours", pytest.param("released", marks=pytest.mark.slow)])
async def test_tokens_from_inside_a_step_come_once_after_a_kill(deployment, client, tmp_path):
    package = ROOT
    if client == "released":
        (package := tmp_path / "released").mkdir()
        archive = subprocess.run(
            ["git", "archive", RELEASE, "agentserve"], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x"], cwd=package, input=archive.stdout, check=True)
    command = [sys.executable, "-c", READER, f"{deployment.uri}/probe/story"]
    environment = {**os.environ, "PYTHONPATH": str(package)}
    reader = await asyncio.create_subprocess_exec(
        *command, cwd=package, env=environment, stdout=subprocess.PIPE
    )
    try:
        for _ in WORDS:
            assert await reader.stdout.readline() == b"\n"
        await deployment.at_their_gates(["story"])
        await deployment.replace(signal.SIGKILL)
        home, heard, result = json.loads((await reader.communicate())[0])
    finally:
        if reader.returncode is None:
            reader.kill()
    assert home.startswith(str(package))
    # The released client's stream ends with any result that is not null.
    assert heard == [*WORDS, " The end.", *([result] if client == "released" else [])]
    assert (result, effects("story", deployment.folder)) == ({"words": 4}, ["model"])
