"""Durability under kill -9, with real processes: python -m benchmarks.faults [RUN ...]

sqlite, redis   three servers on that store; a random one is killed and replaced, again and again
outage          three replicas; Redis itself is killed and restarted under them
takeover        three replicas; one is killed for good, and its tasks are timed until they finish

Exits with 1 if anything was lost, stuck or repeated, or if a takeover took more than two leases.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from tests.support.faults import Fleet, storm, takeover
from tests.support.redis_server import RedisServer

RUNS = ("sqlite", "redis", "outage", "takeover")


async def passes(run: str, options: argparse.Namespace) -> bool:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = None if run == "sqlite" else stack.enter_context(RedisServer(folder / "redis"))
        fleet = await stack.enter_async_context(
            Fleet(folder, 3, redis.url if redis else None, options.lease, 32)
        )
        if run == "takeover":
            seconds = await takeover(fleet, 30)
            leases: float = max(seconds) / options.lease
            print(
                f"{run}: {len(seconds)} tasks finished elsewhere within {max(seconds):.2f} s, {leases:.2f} leases"
            )
            return leases <= 2
        began = time.monotonic()
        kills = options.outages if run == "outage" else options.kills
        report = await storm(
            fleet,
            tasks=options.tasks,
            kills=kills,
            seed=options.seed,
            pause=0.2,
            redis=redis if run == "outage" else None,
            patience=180,
        )
        counts = ", ".join(f"{count} {what}" for what, count in sorted(report.counts.items()))
        print(f"{run}: {kills} kills in {time.monotonic() - began:.0f} s; {counts}")
        print(f"  faults: {dict(report.faults) or 'none'}", flush=True)
        return not report.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="RUN", default=RUNS, help="default: all four")
    parser.add_argument(
        "--tasks", type=int, default=1000, help="resumable ones; a fifth as many more are not"
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--outages", type=int, default=5)
    parser.add_argument("--lease", type=float, default=3)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"there is no run {min(unknown)!r}; choose from {', '.join(RUNS)}")
    results = [asyncio.run(passes(run, options)) for run in options.runs]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
