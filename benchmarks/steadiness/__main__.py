"""Prints what each run saw, and exits with 1 if the server did not hold. It needs Linux."""

from __future__ import annotations

import argparse
import resource
import sys

import uvloop

from benchmarks.steadiness import abuse, kills, overload, soak, uploads

RUNS = {
    "abuse": abuse.run,
    "overload": overload.run,
    "uploads": uploads.run,
    "kills": kills.run,
    "soak": soak.run,
}


async def run(names: list[str], minutes: float) -> bool:
    held = True
    print("| Run | Seen | Held |\n|---|---|---|")
    for name in names:
        async for finding in RUNS[name](minutes):
            print(f"| {finding.name} | {finding.seen} | {'yes' if finding.held else '**no**'} |", flush=True)
            held &= finding.held
    return held


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.steadiness", description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"any of {', '.join(RUNS)}; all by default")
    parser.add_argument("--minutes", type=float, default=10, help="of load in the soak")
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"there is no run {min(unknown)!r}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    sys.exit(not uvloop.run(run(options.runs or list(RUNS), options.minutes)))


main()
