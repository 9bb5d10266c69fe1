"""Prints what each run saw, and exits with 1 if the server did not hold. It needs Linux."""

from __future__ import annotations

import argparse
import resource
import sys
from collections.abc import AsyncIterator, Callable

import uvloop

from benchmarks.steadiness import abuse, agents, kills, overload, soak, uploads
from benchmarks.steadiness.rig import Finding

RUNS: dict[str, Callable[[argparse.Namespace], AsyncIterator[Finding]]] = {
    "abuse": lambda options: abuse.run(options.minutes),
    "overload": lambda options: overload.run(options.minutes),
    "uploads": lambda options: uploads.run(options.minutes),
    "kills": lambda options: kills.run(options.minutes),
    "soak": lambda options: soak.run(options.minutes),
    "agents": lambda options: agents.run(options.minutes, options.store, options.cores),
}


async def run(options: argparse.Namespace) -> bool:
    held = True
    print("| Run | Seen | Held |\n|---|---|---|")
    for name in options.runs or RUNS:
        async for finding in RUNS[name](options):
            print(f"| {finding.name} | {finding.seen} | {'yes' if finding.held else '**no**'} |", flush=True)
            held &= finding.held
    return held


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.steadiness", description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"any of {', '.join(RUNS)}; all by default")
    parser.add_argument("--minutes", type=float, default=10, help="of load in each soak")
    parser.add_argument("--store", choices=agents.STORES, default="sqlite", help="of the server in `agents`")
    parser.add_argument("--cores", type=float, default=1, help="that the load of `agents` may keep busy")
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"there is no run {min(unknown)!r}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.exit(not uvloop.run(run(options)))


main()
