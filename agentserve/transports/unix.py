"""The Unix socket binding: frames as lines."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import select
import socket
import stat
import struct
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from agentserve.core.calls import Call
from agentserve.core.dispatch.dispatcher import Dispatcher
from agentserve.core.frames.encoding import encode_event
from agentserve.core.ports import Service
from agentserve.core.principals import Peer
from agentserve.core.problems import Problem, SetupError
from agentserve.core.system import open_files
from agentserve.core.values import jsontext
from agentserve.descriptors.addresses import Site
from agentserve.storage.files import locked
from agentserve.transports.accepting import Acceptor
from agentserve.transports.lines import FLUSH_SECONDS, UNCOUNTED, LineSession, LineSessions
from agentserve.transports.sockets import BACKLOG, StallMeter

_READ_SIZE = 256 * 1024
_SWEEP_SECONDS = 0.2


class SocketInUse(SetupError):
    pass


class SocketFile:
    """A listening socket and its file, which has its mode and group from the moment that anyone can connect."""

    def __init__(self, path: Path, mode: int = 0o600, group: int | None = None) -> None:
        self.path = path.absolute()
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            with locked(self.path.parent):  # or two starting servers could each take the other's for stale
                self._remove_if_stale()
                self.socket.bind(str(self.path))
                if group is not None:
                    self._give_to(group)
                self.path.chmod(mode)
                self.socket.listen(BACKLOG)
            self._inode = self.path.stat().st_ino
        except BaseException as error:
            self.socket.close()
            if isinstance(error, OSError):
                raise SetupError(
                    f"Cannot listen on {self.path} ({error.strerror or error}). Choose another path with --unix."
                ) from None
            raise

    def close(self) -> None:
        """Removes the file, unless a successor has already replaced it."""
        self.socket.close()
        with contextlib.suppress(OSError):
            if self.path.lstat().st_ino == self._inode and not _answers(self.path):
                self.path.unlink()

    def _give_to(self, group: int) -> None:
        try:
            os.chown(self.path, -1, group, follow_symlinks=False)
        except OSError as error:
            self.path.unlink()
            raise SetupError(
                f"{self.path} cannot be given to group {group} ({error.strerror}). "
                "Add this user to that group, or change --unix-group."
            ) from None

    def _remove_if_stale(self) -> None:
        if not os.path.lexists(self.path):
            return
        if not stat.S_ISSOCK(self.path.lstat().st_mode):
            raise SetupError(f"{self.path} exists and is not a socket. Choose another path with --unix.")
        if _answers(self.path):
            raise SocketInUse(f"Another server is listening on {self.path}. Choose another path with --unix.")
        self.path.unlink()


class UnixListener(Service):
    def __init__(self, dispatcher: Dispatcher, site: Site, listening: socket.socket) -> None:
        self._dispatcher = dispatcher
        self._site = site
        self._socket = listening
        self._acceptor: Acceptor | None = None
        self._sweeper: asyncio.Task[None] | None = None
        self._sessions = LineSessions()
        self._callers: dict[asyncio.Task[Any], _Caller] = {}

    async def open(self, stack: AsyncExitStack) -> None:
        self._site.announce(unix=self._socket.getsockname())

    async def start(self) -> None:
        def protocol() -> asyncio.StreamReaderProtocol:
            return asyncio.StreamReaderProtocol(asyncio.StreamReader(_READ_SIZE), self._serve)

        self._acceptor = Acceptor(self._socket, protocol, self._refusal)
        self._sweeper = asyncio.create_task(self._sweep())

    async def hand_over(self) -> None:
        await self.stop_accepting()
        while self._callers or (self._acceptor and self._acceptor.opening):
            await asyncio.sleep(0.005)

    async def stop_accepting(self) -> None:
        if self._acceptor is not None:
            self._acceptor.stop()

    async def close(self) -> None:
        if self._acceptor is not None:
            await self._acceptor.close()
        await self._sessions.flush()
        for caller in self._callers.values():
            caller.writer.close()
        if self._callers:
            await asyncio.wait(self._callers, timeout=FLUSH_SECONDS)
        for task, caller in self._callers.items():
            caller.drop()
            task.cancel()
        if self._sweeper is not None:
            self._sweeper.cancel()
            await asyncio.wait([self._sweeper, *self._callers], timeout=FLUSH_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task is not None
        caller = self._callers[task] = _Caller(self._dispatcher, writer)
        try:
            with contextlib.suppress(OSError, Problem, asyncio.CancelledError):
                self._sessions.add(session := caller.session)
                try:
                    while data := await reader.read(_READ_SIZE):
                        await session.feed(data)
                        if session.pending > UNCOUNTED:
                            await caller.make_room()
                    if not caller.hung_up():
                        await session.feed(b"\n")
                        session.connection.end_of_frames()
                        await session.finish()
                finally:
                    await self._sessions.end(session)
                writer.close()
                await writer.wait_closed()
        finally:
            caller.drop()
            del self._callers[task]

    def _refusal(self, frames: bytes) -> bytes:
        """An error for the first frame, if that has an id, and then one without an id for all the others."""
        problem = open_files.shortage("accepting a connection", started=False)
        event = self._dispatcher.refuse(Call(None, None, b"", {}, "unix"), problem)
        first = (jsontext.object_in(frames.partition(b"\n")[0]) or {}).get("id")
        return (encode_event(first, event) if type(first) in (int, str) else b"") + encode_event(None, event)

    async def _sweep(self) -> None:
        """Nothing reports a hang-up once the caller has shut its writing side, or while reading is paused."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for caller in self._callers.values():
                stalled = caller.meter.stalled(caller.writer.transport)
                if stalled or (caller.session.connection.busy and caller.hung_up()):
                    caller.drop()


class _Caller:
    def __init__(self, dispatcher: Dispatcher, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.meter = StallMeter(dispatcher.limits.stall_timeout)
        self._resources = dispatcher.resources
        self._socket = writer.get_extra_info("socket")
        self._peer = _peer(self._socket)
        self.session = LineSession(dispatcher, self._write, "unix", peer=self._peer)

    async def make_room(self) -> None:
        """Wait until more of a long line may be read. One too slow to keep its room ends the connection."""
        connection, resources = self.session.connection, self._resources
        if (claim := connection.claim) is None:
            call = Call(None, None, b"", {}, "unix", self._peer)
            claim = connection.claim = resources.memory.claim(call, shared=True)
            claim.on_refusal = self.drop
        claim.received = self.session.pending
        if claim.received > claim.room:
            await claim.reserve(None, resources.limits.max_message, 3 * _READ_SIZE)

    def hung_up(self) -> bool:
        if self.writer.is_closing():
            return True
        poll = select.poll()
        poll.register(self._socket.fileno(), select.POLLHUP)
        return bool(poll.poll(0))

    def drop(self) -> None:
        self.session.abandon()
        self.writer.transport.abort()

    async def _write(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data)
        await self.writer.drain()


def _peer(connected: socket.socket) -> Peer:
    if sys.platform != "linux":
        return Peer()
    layout = struct.Struct("iII")
    _, uid, gid = layout.unpack(connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return Peer(uid=uid, gid=gid)


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(str(path)) not in (errno.ECONNREFUSED, errno.ENOENT)
