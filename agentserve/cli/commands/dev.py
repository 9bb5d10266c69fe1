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
from agentserve.core.problems import SetupError
from agentserve.security.hosts import is_loopback
from agentserve.server.settings.environment import PREFIX, read_env_file
from agentserve.server.settings.model import load_settings

_STOP_SECONDS = 5
_POLL_MILLISECONDS = 200


@with_server_flags
def command(target: Target, env_file: EnvFile = None, **settings: Any) -> None:
    """Serve for development: plain HTTP on loopback, the console, a line for each call, and reload on change."""
    import watchfiles

    load_settings(settings)  # a bad flag is no mistake that an edit could mend
    arguments = ["run", target, *(["--env-file", str(env_file)] if env_file else [])]
    changes = watchfiles.watch(
        *_folders(Path(target.partition(":")[0])),
        watch_filter=None,  # with one, it would not yield for as long as other files keep changing
        yield_on_timeout=True,
        rust_timeout=_POLL_MILLISECONDS,
        ignore_permission_denied=True,
    )
    is_source = watchfiles.PythonFilter()
    sources = ([path for change, path in batch if is_source(change, path)] for batch in changes)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        next(sources)  # watching begins here, so no edit is missed while the server starts
        while True:
            edits = _edits(sources, env_file, _content(env_file))
            with _serving(arguments, _environment(settings, env_file)) as server:
                changed = _wait_for_change(edits, server)
            _say(f"\n{os.path.relpath(changed)} changed; reloading.")


def _environment(flags: dict[str, Any], env_file: Path | None) -> dict[str, str]:
    """The flags as variables, and the defaults of development for what the user has set nowhere."""
    given = {
        PREFIX + name.upper(): ",".join(value) if isinstance(value, list) else str(value)
        for name, value in flags.items()
    }
    known = os.environ | given
    with contextlib.suppress(SetupError):  # the server will show it
        known = (read_env_file(env_file) if env_file else {}) | known

    def setting(name: str) -> str | None:
        return known.get(PREFIX + name) or known.get(f"{PREFIX}{name}_FILE")

    plain = is_loopback(setting("HOST") or "localhost") and not (setting("TLS_CERT") or setting("CLIENT_CA"))
    defaults = {"NO_TLS": plain, "CONSOLE": True, "LOG_CALLS": True, "LOG_LEVEL": "info", "GRACE": 0.5}
    return {PREFIX + name: str(value) for name, value in defaults.items() if not setting(name)} | given


def _folders(target: Path) -> set[Path]:
    here = Path.cwd()
    elsewhere = target.exists() and not target.resolve().is_relative_to(here)
    return {here, target.resolve().parent} if elsewhere else {here}


def _edits(
    sources: Iterator[list[str]], env_file: Path | None, content: bytes | None
) -> Iterator[str | None]:
    """A changed file, or None every so often. The env file is polled: its folder may be all of home."""
    for changed in sources:
        yield (str(env_file) if _content(env_file) != content else min(changed, default=None))


def _content(file: Path | None) -> bytes | None:
    try:
        return file.read_bytes() if file and file.is_file() else None
    except OSError:
        return None


def _wait_for_change(edits: Iterator[str | None], server: subprocess.Popen[bytes]) -> str:
    told = False
    while not (changed := next(edits)):
        if server.poll() is not None and not told:
            told = True
            _say("The server is not running. Waiting for a change.")
    return changed


@contextlib.contextmanager
def _serving(arguments: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    watched, held = os.pipe()  # `held` closes when this process dies, even by SIGKILL
    # Without -B, two edits of the same length within a second would share a cached compilation.
    program = [sys.executable, "-B", "-m", "agentserve.cli.dev_child", str(watched), *arguments]
    server = subprocess.Popen(program, env=os.environ | env, pass_fds=[watched])
    os.close(watched)
    try:
        yield server
    finally:
        server.terminate()
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
        os.close(held)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
