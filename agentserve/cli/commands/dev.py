"""`agentserve dev`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentserve.cli.flags import EnvFile, Target, with_server_flags
from agentserve.server.environment import PREFIX
from agentserve.server.settings import load_settings

_STOP_SECONDS = 5
_POLL_MILLISECONDS = 200


@with_server_flags
def command(target: Target, env_file: EnvFile = None, **settings: Any) -> None:
    """Serve for development: plain HTTP on loopback, the console, a line for each call, and reload on change."""
    import watchfiles

    tls = any(name in settings for name in ("tls_cert", "client_ca"))
    settings = {
        "no_tls": not tls,
        "console": True,
        "log_calls": True,
        "log_level": "info",
        "grace": 0.5,
        **settings,
    }
    load_settings(settings)  # a bad flag is no mistake that an edit could mend
    env = {
        PREFIX + name.upper(): ",".join(value) if isinstance(value, list) else str(value)
        for name, value in settings.items()
    }
    arguments = ["run", target, *(["--env-file", str(env_file)] if env_file else [])]
    extra = {env_file.absolute()} if env_file else set()
    python = watchfiles.PythonFilter()
    changes = watchfiles.watch(
        *_folders([Path(target.partition(":")[0]), *extra]),
        watch_filter=lambda change, path: python(change, path) or Path(path) in extra,
        yield_on_timeout=True,
        rust_timeout=_POLL_MILLISECONDS,
        ignore_permission_denied=True,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        next(changes)  # watching begins here, so no edit is missed while the server starts
        while True:
            with _serving(arguments, env) as server:
                changed = _wait_for_change(changes, server)
            _say(f"\n{os.path.relpath(min(path for _, path in changed))} changed; reloading.")


def _folders(files: list[Path]) -> set[Path]:
    here = Path.cwd()
    return {
        here,
        *(
            file.absolute().parent
            for file in files
            if file.exists() and not file.resolve().is_relative_to(here)
        ),
    }


def _wait_for_change(changes: Iterator[set[Any]], server: subprocess.Popen[bytes]) -> set[Any]:
    told = False
    while not (changed := next(changes)):
        if server.poll() is not None and not told:
            told = True
            _say("The server is not running. Waiting for a change.")
    return changed


@contextlib.contextmanager
def _serving(arguments: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    # Without -B, two edits of the same length within a second would share a cached compilation.
    server = subprocess.Popen([sys.executable, "-B", "-m", "agentserve", *arguments], env=os.environ | env)
    try:
        yield server
    finally:
        server.terminate()
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
