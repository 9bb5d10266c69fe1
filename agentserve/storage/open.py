"""The one place that reads `--store`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from agentserve.core.problems import MissingExtra, SetupError
from agentserve.storage.contract import Store
from agentserve.storage.sqlite.store import SqliteStore


def choose_store(url: str | None, folder: Callable[[], Path], registry: bool = False) -> Store:
    """Opens nothing yet. `folder` is the state folder. Raises SetupError, which never shows a password.

    A `registry` takes in the catalogue that format 1 kept in a file of its own.
    """
    if url and url.strip().lower().startswith(("redis://", "rediss://")):
        try:
            from agentserve.storage.redis.store import RedisStore
        except ImportError as error:
            raise MissingExtra("A Redis store", "redis", error) from None
        return RedisStore(url)
    path = _sqlite_path(url) if url else folder() / "tasks.db"
    catalogue = path.parent / (f"{path.stem}-catalogue.db" if url else "catalogue.db")
    return SqliteStore(path, catalogue if registry else None)


def _sqlite_path(url: str) -> Path:
    """As SQLAlchemy reads it: three slashes before a relative path, and so four in all for an absolute one."""
    path = url.removeprefix("sqlite:///")
    if not path or "://" in path or path == ":memory:":
        raise SetupError("--store takes a file's path, sqlite:///FILE, redis://HOST or rediss://HOST.")
    return Path(path).expanduser()
