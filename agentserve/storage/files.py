"""Folders and files that only their owner may read."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from agentserve.core.problems import SetupError
from agentserve.core.system import forks


def state_folder(path: Path) -> Path:
    """Create the state folder. One that already holds other things is the user's, and is left as it is."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(path.iterdir()):
            with contextlib.suppress(PermissionError):  # a mounted volume may belong to root
                path.chmod(0o700)
            (path / ".gitignore").write_text("*\n")
    except OSError as error:
        raise SetupError(
            f"The state folder {path} cannot be used ({error.strerror}). Choose another with --state-dir."
        ) from None
    return path.absolute()


def runtime_folder() -> Path:
    """The user's folder for sockets and for notes about running servers."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    shared = Path(tempfile.gettempdir(), f"agentserve-{os.getuid()}")
    path = Path(base, "agentserve") if os.path.isdir(base) and os.access(base, os.W_OK) else shared
    try:
        path.mkdir(mode=0o700, exist_ok=True)
        found = path.lstat()
    except OSError as error:
        raise SetupError(
            f"The runtime folder {path} cannot be made ({error.strerror}). Set XDG_RUNTIME_DIR."
        ) from None
    # Under /tmp, another user could have made it first.
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise SetupError(f"{path} is not a folder that only you can use. Remove it, or set XDG_RUNTIME_DIR.")
    return path


def version_of(path: Path) -> object:
    """A value that changes whenever the file is written, replaced, removed or made unreachable."""
    try:
        found = path.stat()
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size


def write_private(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file in one step, so that no reader and no crash sees half of it."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    # Until its folder is flushed, a power cut can undo the replacement and bring back a revoked key.
    with contextlib.suppress(OSError), _opened(path.parent) as folder:  # some file systems cannot
        os.fsync(folder)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out while a file in the folder is made for the first time."""
    with _opened(folder) as descriptor, exclusive(descriptor):
        yield


@contextlib.contextmanager
def exclusive(descriptor: int) -> Iterator[None]:
    """Lock an open file. Closing it would not be enough to unlock it, had another thread forked meanwhile."""
    with forks.withheld(lambda: [descriptor]):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
