"""The `agentserve` command. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Sequence

from agentserve.core.problems import SetupError
from agentserve.server.process.exiting import watchdog
from agentserve.server.tracebacks import print_users_traceback


def main(arguments: Sequence[str] | None = None) -> None:
    """Without `arguments` it is the whole program, and sees to it that the process ends."""
    if arguments is None:
        with watchdog.program():
            _start_quickly(serving=sys.argv[1:2] == ["run"])
            return main(sys.argv[1:])
    try:
        _run_command(list(arguments))
    except SetupError as error:
        print_users_traceback(error)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


def _start_quickly(serving: bool) -> None:
    """What imports make lasts, so searching it for garbage again and again would only delay the start."""
    gc.set_threshold(gc.get_threshold()[0], 200)
    if serving:
        importlib.import_module("agentserve.cli.serving")
        gc.freeze()  # before users' code is imported, whose garbage must still be found


def _run_command(arguments: list[str]) -> None:
    """A server would keep Typer in memory for good, so it gets only a `run` that is not plainly spelt."""
    name = arguments[0] if arguments else None
    if name == "run":
        from agentserve.cli import serving

        if (parsed := serving.parse_plain(arguments[1:])) is not None:
            try:
                return serving.serve(*parsed)
            except KeyboardInterrupt:
                sys.exit(130)
    from agentserve.cli.typer_app import application

    application(name)(arguments, prog_name="agentserve")
