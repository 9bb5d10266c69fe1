"""Prints the costs beside the peers' and the targets, and writes the table and the chart for the docs."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from benchmarks import report, suites
from benchmarks.harness import Bench, Row

_FIRST = ["http", "frames"]
NAMES = [
    *_FIRST,
    *(module.name for module in pkgutil.iter_modules(suites.__path__) if module.name not in _FIRST),
]


async def measure(names: list[str], rounds: int, seconds: float) -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = {name: [] for name in names}
    print(report.HEADER)
    for name in names:
        suite = importlib.import_module(f"{suites.__name__}.{name}")
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            async for row in suite.measure(Bench(stack, folder, rounds, seconds)):
                print(report.table_row(row) + report.verdict(row), flush=True)
                rows[name].append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=0.2, help="the length of a round")
    parser.add_argument("--chart", type=Path, default=Path("performance.svg"), help="where to draw the chart")
    parser.add_argument("--table", type=Path, default=Path("performance.md"), help="where to write the table")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(NAMES):
        parser.error(f"there is no suite {min(unknown)!r}")
    rows = uvloop.run(measure(options.suites or NAMES, options.rounds, options.seconds))
    report.write([row for suite in rows.values() for row in suite], options.table)
    rows.pop("scale", None)  # it has no peer to be charted against
    report.draw([row for suite in rows.values() for row in suite], options.chart)


main()
