"""Registry search through its HTTP API: `python -m benchmarks.search FOLDER`.

FOLDER holds ToolE, from the MetaTool benchmark by Yue Huang and co-authors (github.com/HowieHwong/MetaTool, MIT):
their `plugin_des.json`, and rows of their `all_clean_data.csv` as `queries.csv`.

Choose a model or a weight on the tuning half alone, which is the first query and every second one after it.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import math
import random
import shutil
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import psutil

from agentserve.registry.ranking import DEFAULT_MODEL
from tests.support.processes import ServerProcess

_KEY = "a-key-for-this-benchmark-alone"
_AGENTS = 10_000
_BATCH = 200
_TIMED_QUERIES = 300


class Registry(NamedTuple):
    http: httpx2.Client
    process: psutil.Process
    start_seconds: float

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def add(self, records: list[dict[str, Any]]) -> None:
        for start in range(0, len(records), _BATCH):
            self.http.post("/agents", json=records[start : start + _BATCH]).raise_for_status()

    def search(self, query: str, method: str) -> list[str]:
        reply = self.http.post("/agents/search", json={"query": query, "top": 5}).raise_for_status().json()
        if reply["method"] != method:
            raise RuntimeError(f"The search was {reply['method']}, not {method}.")
        return [result["name"] for result in reply["results"]]


@contextlib.contextmanager
def registry(state: Path, model: str) -> Iterator[Registry]:
    state.mkdir(parents=True, exist_ok=True)
    quiet = ["--port", 0, "--no-tls", "--no-grpc", "--no-unix", "--mqtt", "off", "--rate-limit", "off"]
    began = time.perf_counter()
    server = ServerProcess(["registry", *quiet, "--admin-key", _KEY, "--embedding-model", model], state)
    try:
        server.wait_for("  curl ", timeout=1800).ready()
        headers = {"authorization": f"Bearer {_KEY}"}
        with httpx2.Client(
            base_url=server.addresses.http, headers=headers, timeout=300, trust_env=False
        ) as http:
            yield Registry(http, psutil.Process(server.process.pid), time.perf_counter() - began)
    finally:
        server.kill()


def record(number: int, name: str, description: str) -> dict[str, Any]:
    return {
        "id": f"agent-{number}",
        "name": name,
        "description": description,
        "endpoint": f"https://example.com/{number}",
    }


def quality(folder: Path, tools: dict[str, str], queries: list[dict[str, str]], model: str) -> str:
    method = "lexical" if model == "off" else "hybrid"
    with registry(folder, model) as server:
        server.add([record(number, *tool) for number, tool in enumerate(tools.items())])
        before, gains = server.cpu_seconds(), []
        for query in queries:
            names = server.search(query["Query"], method)
            gains.append(1 / math.log2(names.index(query["Tool"]) + 2) if query["Tool"] in names else 0)
        cost = (server.cpu_seconds() - before) / len(queries) * 1e3
        memory = server.process.memory_info().rss / 1e6
        scores = " | ".join(f"{statistics.mean(part):.3f}" for part in (gains[1::2], gains[0::2], gains))
        return f"| {method} | {scores} | {cost:.1f} | {memory:.0f} |"


def fill(folder: Path, tools: dict[str, str], model: str) -> str:
    """Each made-up agent joins two real descriptions. Returns the CPU seconds that it took."""
    filled = folder / "filled"
    if not filled.exists():
        rng, texts = random.Random(_AGENTS), list(tools.items())
        pairs = enumerate(rng.sample(texts, 2) for _ in range(_AGENTS))
        records = [record(n, f"{one[0]} {n}", f"{one[1][:100]} {other[1][:60]}") for n, (one, other) in pairs]
        with registry(folder, model) as server:
            before = server.cpu_seconds()
            server.add(records)
            filled.write_text(f"{server.cpu_seconds() - before:.0f}")
    return filled.read_text()


def multiply(folder: Path, copy: Path) -> None:
    """Ten of each entry, under ids of their own. Embedding that many would take ten times the filling."""
    shutil.copytree(folder, copy)
    with contextlib.closing(sqlite3.connect(copy / ".agentserve/tasks.db")) as db, db:
        rows = db.execute("SELECT id, revision, body FROM records WHERE id LIKE 'entry:%'").fetchall()
        for n in range(1, 10):
            renamed = (
                (key.replace("agent-", f"agent{n}-"), revision, body.replace(b'"agent-', b'"agent%d-' % n))
                for key, revision, body in rows
            )
            db.executemany("INSERT INTO records VALUES ('registry', ?, ?, '{}', NULL, ?)", renamed)


def scale(folder: Path, queries: list[dict[str, str]], model: str, size: int) -> str:
    """After a restart, from what was stored."""
    with registry(folder, model) as server:
        if (count := server.http.get("/agents", params={"top": 1}).json()["count"]) != size:
            raise RuntimeError(f"The catalogue has {count} entries, not {size}.")
        times = []
        for query in random.Random(0).sample(queries, _TIMED_QUERIES):
            began = time.perf_counter()
            if len(server.search(query["Query"], "hybrid")) != 5:
                raise RuntimeError("A search came back short.")
            times.append((time.perf_counter() - began) * 1e3)
        p50, p95 = (sorted(times)[len(times) * share // 100] for share in (50, 95))
        memory = server.process.memory_info().rss / 1e6
        cells = [f"{size:,}", f"{p50:.1f}", f"{p95:.1f}", f"{memory:.0f}", f"{server.start_seconds:.1f}"]
        return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--no-quality", action="store_true")
    parser.add_argument("--no-scale", action="store_true")
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps the large catalogue, which is slow to fill"
    )
    options = parser.parse_args()
    tools = json.loads((options.folder / "plugin_des.json").read_text("utf-8-sig"))
    with (options.folder / "queries.csv").open(encoding="utf-8-sig", newline="") as file:
        queries = list(csv.DictReader(file))
    with tempfile.TemporaryDirectory() as scratch:
        if not options.no_quality:
            print("| Method | nDCG@5, held out | Tuning half | All | CPU for a search, ms | Memory, MB |")
            print("|---|--:|--:|--:|--:|--:|")
            for number, model in enumerate(["off", options.model]):
                print(quality(Path(scratch, str(number)), tools, queries, model), flush=True)
        if options.no_scale:
            return
        small, large = (options.keep or Path(scratch, "small")).absolute(), Path(scratch, "large")
        print(f"\nAdding {_AGENTS:,} agents took {fill(small, tools, options.model)} s of CPU.\n")
        multiply(small, large)
        print("| Agents | p50, ms | p95, ms | Memory, MB | Restart, s |\n|--:|--:|--:|--:|--:|")
        for folder, size in ((small, _AGENTS), (large, 10 * _AGENTS)):
            print(scale(folder, queries, options.model, size), flush=True)


main()
