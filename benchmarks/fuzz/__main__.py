"""Fuzzes the targets that are named, or else all: `python -m benchmarks.fuzz cron topics -max_total_time=60`.

It needs the `fuzz` dependency group. Options go to libFuzzer, and a file is run as the only input. A target fails on
any exception but a Problem, on one that is logged, and on a broken promise.
"""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

import atheris

from benchmarks.fuzz.targets import TARGETS, mutate

# A server imports these only on first use.
_LATE = ("bridges.chat", "bridges.mcp", "conversations", "files", "tasks.schedules", "transports.http")


def refuse_connections(event: str, arguments: tuple[object, ...]) -> None:
    """An input may come to name a webhook, or any other address."""
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("A fuzzed process makes no connections.")


def fuzz(name: str, options: list[str]) -> None:
    (target, seeds), corpus = TARGETS[name], Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    sys.addaudithook(refuse_connections)
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
        target(seed)  # so that start-up takes none of the time
    inputs = [] if any(Path(option).is_file() for option in options) else [str(corpus)]
    defaults = [f"-artifact_prefix={corpus}/", "-timeout=60", "-max_total_time=45", "-max_len=7000"]
    atheris.Setup([sys.argv[0], *defaults, *options, *inputs], target, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> None:
    """Instrumenting is slow, so it is done once. libFuzzer ends its process, so each target has its own."""
    with atheris.instrument_imports(include=["agentserve", "cronsim", "python_multipart"]):
        import cronsim  # noqa: F401

        import agentserve.bridges.matrix  # noqa: F401
        from benchmarks.fuzz import frameworks, ids, matrix, readers, requests  # noqa: F401 (they fill TARGETS)

        for package in (importlib.import_module(f"agentserve.{name}") for name in _LATE):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
    options = [given for given in sys.argv[1:] if given.startswith("-") or Path(given).is_file()]
    names = [given for given in sys.argv[1:] if given not in options]
    if not set(names) <= set(TARGETS):
        sys.exit(f"The targets are {', '.join(TARGETS)}.")
    failed = []
    for name in names or TARGETS:
        print(f"Target {name}", file=sys.stderr, flush=True)
        if not (child := os.fork()):  # multiprocessing would skip the exit handler that saves a failing input
            fuzz(name, options)
        failed += [name] if os.waitpid(child, 0)[1] else []
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


main()
