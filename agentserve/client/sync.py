"""The blocking client, and the thread that runs the asynchronous one for it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from datetime import datetime
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from agentserve.client.caller import Caller, Uri
from agentserve.client.calls.downloads import StoredFile
from agentserve.client.calls.handles import TaskHandle
from agentserve.client.calls.tools import Described, Tool
from agentserve.client.client import Arguments, Client
from agentserve.client.fleet import KEPT_SECONDS, DeviceReply
from agentserve.client.messages import Update
from agentserve.client.options import ConversationOptions, Options
from agentserve.client.resolution import Resolution
from agentserve.client.search import Hits, SearchOptions
from agentserve.core.blobs import Blob
from agentserve.core.caller_files import Source
from agentserve.core.clock import Duration
from agentserve.core.system.loops import LoopName, new_loop, run_until_done

T = TypeVar("T")
_CALLBACKS = (
    "on_progress",
    "on_ask",
    "on_approval",
    "on_task",
    "on_conversation",
    "on_restart",
    "on_result",
    "token",
    "api_key",
)

_Jobs = queue.SimpleQueue[Callable[[], None] | None]
_caller: contextvars.ContextVar[_Jobs] = contextvars.ContextVar("the blocked thread's jobs")
_END = object()


class ClientPortal:
    """An event loop on a thread of its own, which any number of threads may use.

    anyio's portal cancels at every await, so a call that is given up could not cancel its task.
    """

    def __init__(self, loop: LoopName = "uvloop") -> None:
        self.closed = False
        self._process = os.getpid()
        self._loop = new_loop(loop)
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="agentserve-client", daemon=True)
        self._thread.start()

    def run(self, start: Callable[[], Awaitable[T]]) -> T:
        """Blocks, running any callbacks meanwhile. Ctrl-C cancels the work."""
        if self.closed:
            raise RuntimeError("The client is closed.")
        if os.getpid() != self._process:  # the loop's thread is not in the child, which would wait for ever
            raise RuntimeError("A blocking client does not survive a fork. Make one in each process.")
        if threading.current_thread() is self._thread:
            raise RuntimeError("A blocking client cannot be called from its own event loop.")
        jobs = _Jobs()

        async def work() -> T:
            _caller.set(jobs)
            return await start()

        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        future.add_done_callback(lambda _: jobs.put(None))
        try:
            while (job := jobs.get()) is not None:
                job()
        except BaseException:
            future.cancel()
            raise
        return future.result()

    def iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        try:
            while (item := self.run(lambda: anext(items, _END))) is not _END:
                yield item  # type: ignore[misc]
        finally:
            # If it is being cancelled, or the client is closed, the loop closes it instead.
            with contextlib.suppress(RuntimeError):
                self.run(items.aclose)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            run_until_done(self._loop, self._loop.create_task(self._stop.wait()))


def _on_callers_thread(callback: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """There a callback may block, read the terminal or use the client again."""

    async def relay(*arguments: Any) -> Any:
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def job() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(callback(*arguments))
                except StopIteration as error:  # which a future cannot hold
                    outcome.set_exception(RuntimeError(f"{callback!r} raised {error!r}"))
                except Exception as error:
                    outcome.set_exception(error)

        _caller.get().put(job)
        value = await asyncio.wrap_future(outcome)
        return await value if inspect.isawaitable(value) else value

    return relay


class SyncCaller:
    """`Caller` for code that blocks. Callbacks run on the thread that made the call."""

    def __init__(self, portal: ClientPortal, caller: Caller) -> None:
        self._portal = portal
        self._caller = caller

    @overload
    def call(self, uri: Uri, params: Any = None, *, returns: type[T], **options: Unpack[Options]) -> T: ...
    @overload
    def call(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> Any: ...
    def call(self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]) -> Any:
        """As `Client.call`."""
        return self._portal.run(lambda: self._caller.call(uri, params, returns=returns, **relayed(options)))

    @overload
    def stream(
        self, uri: Uri, params: Any = None, *, returns: type[T], **options: Unpack[Options]
    ) -> Generator[T, None, None]: ...
    @overload
    def stream(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> Generator[Any, None, None]: ...
    def stream(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> Generator[Any, None, None]:
        """As `Client.stream`."""
        return self._portal.iterate(self._caller.stream(uri, params, returns=returns, **relayed(options)))

    def submit(self, uri: Uri, params: Any = None, **options: Unpack[Options]) -> SyncTaskHandle:
        """As `Client.submit`."""
        handle = self._portal.run(lambda: self._caller.submit(uri, params, **relayed(options)))
        return SyncTaskHandle(self._portal, handle)

    def send(
        self, uri: Uri, params: Any = None, *, ttl: Duration = KEPT_SECONDS, **options: Unpack[Options]
    ) -> None:
        """As `Client.send`."""
        self._portal.run(lambda: self._caller.send(uri, params, ttl=ttl, **relayed(options)))

    def devices(
        self, uri: Uri, *, labels: Mapping[str, str] | None = None, **options: Unpack[Options]
    ) -> Generator[dict[str, Any], None, None]:
        """As `Client.devices`."""
        return self._portal.iterate(self._caller.devices(uri, labels=labels, **relayed(options)))

    def broadcast(
        self,
        uri: Uri,
        params: Any = None,
        *,
        labels: Mapping[str, str] | None = None,
        returns: Any = Any,
        **options: Unpack[Options],
    ) -> Generator[DeviceReply, None, None]:
        """As `Client.broadcast`."""
        replies = self._caller.broadcast(uri, params, labels=labels, returns=returns, **relayed(options))
        return self._portal.iterate(replies)

    def tools(self, uri: Uri, **options: Unpack[Options]) -> list[SyncTool]:
        """As `Client.tools`, and each of them blocks."""
        tools = self._portal.run(lambda: self._caller.tools(uri, **relayed(options)))
        return [SyncTool(self._portal, tool) for tool in tools]

    def task(self, uri: Uri, task_id: str, **options: Unpack[Options]) -> SyncTaskHandle:
        """As `Client.task`."""
        return SyncTaskHandle(self._portal, self._caller.task(uri, task_id, **relayed(options)))

    def tasks(
        self,
        uri: Uri,
        *,
        status: str | None = None,
        labels: Mapping[str, str] | None = None,
        owner: str | None = None,
        parent: str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        **options: Unpack[Options],
    ) -> Generator[dict[str, Any], None, None]:
        """As `Client.tasks`."""
        filters = {"owner": owner, "parent": parent, "since": since, "until": until} | relayed(options)
        return self._portal.iterate(self._caller.tasks(uri, status=status, labels=labels, **filters))

    def questions(self, uri: Uri, **options: Unpack[Options]) -> Generator[dict[str, Any], None, None]:
        """As `Client.questions`."""
        return self._portal.iterate(self._caller.questions(uri, **relayed(options)))

    def create_schedule(
        self,
        uri: Uri,
        params: Any = None,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        at: datetime | str | None = None,
        tz: str = "UTC",
        overlap: Literal["skip", "allow"] = "skip",
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """As `Client.create_schedule`."""
        given = {"cron": cron, "every": every, "at": at, "tz": tz, "overlap": overlap} | relayed(options)
        return self._portal.run(lambda: self._caller.create_schedule(uri, params, **given))

    def schedules(
        self, uri: Uri, *, owner: str | None = None, **options: Unpack[Options]
    ) -> Generator[dict[str, Any], None, None]:
        """As `Client.schedules`."""
        return self._portal.iterate(self._caller.schedules(uri, owner=owner, **relayed(options)))

    def get_schedule(self, uri: Uri, schedule_id: str, **options: Unpack[Options]) -> dict[str, Any]:
        """As `Client.get_schedule`."""
        return self._portal.run(lambda: self._caller.get_schedule(uri, schedule_id, **relayed(options)))

    def delete_schedule(self, uri: Uri, schedule_id: str, **options: Unpack[Options]) -> None:
        """As `Client.delete_schedule`."""
        self._portal.run(lambda: self._caller.delete_schedule(uri, schedule_id, **relayed(options)))

    def conversations(
        self, uri: Uri, *, owner: str | None = None, **options: Unpack[Options]
    ) -> Generator[dict[str, Any], None, None]:
        """As `Client.conversations`."""
        return self._portal.iterate(self._caller.conversations(uri, owner=owner, **relayed(options)))

    def get_conversation(
        self, uri: Uri, conversation_id: str, **options: Unpack[ConversationOptions]
    ) -> dict[str, Any]:
        """As `Client.get_conversation`."""
        return self._portal.run(
            lambda: self._caller.get_conversation(uri, conversation_id, **relayed(options))
        )

    def messages(
        self, uri: Uri, conversation_id: str, **options: Unpack[ConversationOptions]
    ) -> Generator[dict[str, Any], None, None]:
        """As `Client.messages`."""
        return self._portal.iterate(self._caller.messages(uri, conversation_id, **relayed(options)))

    def delete_conversation(
        self, uri: Uri, conversation_id: str, **options: Unpack[ConversationOptions]
    ) -> None:
        """As `Client.delete_conversation`."""
        self._portal.run(lambda: self._caller.delete_conversation(uri, conversation_id, **relayed(options)))

    def put_file(
        self,
        uri: Uri,
        source: Source,
        *,
        name: str | None = None,
        media_type: str | None = None,
        **options: Unpack[Options],
    ) -> Blob:
        """As `Client.put_file`."""
        given = {"name": name, "media_type": media_type} | relayed(options)
        return self._portal.run(lambda: self._caller.put_file(uri, source, **given))

    def get_file(self, uri: Uri, file: StoredFile, **options: Unpack[Options]) -> Blob:
        """As `Client.get_file`."""
        return self._portal.run(lambda: self._caller.get_file(uri, file, **relayed(options)))

    def download_file(
        self,
        uri: Uri,
        file: StoredFile,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        **options: Unpack[Options],
    ) -> Blob:
        """As `Client.download_file`."""
        given = {"overwrite": overwrite} | relayed(options)
        return self._portal.run(lambda: self._caller.download_file(uri, file, path, **given))

    def stream_file(
        self,
        uri: Uri,
        file: StoredFile,
        *,
        start: int = 0,
        end: int | None = None,
        **options: Unpack[Options],
    ) -> Generator[bytes, None, None]:
        """As `Client.stream_file`."""
        return self._portal.iterate(
            self._caller.stream_file(uri, file, start=start, end=end, **relayed(options))
        )

    def delete_file(self, uri: Uri, file: StoredFile, **options: Unpack[Options]) -> None:
        """As `Client.delete_file`."""
        self._portal.run(lambda: self._caller.delete_file(uri, file, **relayed(options)))

    def whoami(self, uri: Uri, **options: Unpack[Options]) -> dict[str, Any]:
        """As `Client.whoami`."""
        return self._portal.run(lambda: self._caller.whoami(uri, **relayed(options)))

    def erase_me(self, uri: Uri, **options: Unpack[Options]) -> None:
        """As `Client.erase_me`."""
        self._portal.run(lambda: self._caller.erase_me(uri, **relayed(options)))

    def resolve(self, uri: Uri, **options: Unpack[Options]) -> Resolution:
        """As `Client.resolve`."""
        return self._portal.run(lambda: self._caller.resolve(uri, **relayed(options)))


class SyncClient(SyncCaller):
    """`Client` for code that blocks, with the same arguments. Threads may share one."""

    def __init__(self, **settings: Unpack[Arguments]) -> None:
        self._client = Client(**relayed(settings))
        super().__init__(ClientPortal(), self._client)

    def search(self, registry: str, query: str = "", **options: Unpack[SearchOptions]) -> Hits:
        """As `Client.search`."""
        return self._portal.run(lambda: self._client.search(registry, query, **options))

    def close(self) -> None:
        """As `Client.aclose`. Calls then raise RuntimeError."""
        if not self._portal.closed:
            try:
                self._portal.run(self._client.aclose)
            finally:
                self._portal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SyncTool(Described):
    """`Tool` for code that blocks."""

    def __init__(self, portal: ClientPortal, tool: Tool) -> None:
        super().__init__(tool.name, tool.description, tool.schema, tool.read_only)
        self._portal = portal
        self._tool = tool

    def __call__(self, params: Mapping[str, Any] | None = None, /, **named: Any) -> Any:
        """As `Tool`."""
        return self._portal.run(lambda: self._tool(params, **named))


class SyncTaskHandle:
    """`TaskHandle` for code that blocks."""

    def __init__(self, portal: ClientPortal, handle: TaskHandle) -> None:
        self.id = handle.id
        """As `TaskHandle.id`."""
        self.uri = handle.uri
        """As `TaskHandle.uri`."""
        self._portal = portal
        self._handle = handle

    def __repr__(self) -> str:
        return f"SyncTaskHandle({self.id!r})"

    def get(self) -> dict[str, Any]:
        """As `TaskHandle.get`."""
        return self._portal.run(self._handle.get)

    def status(self) -> str:
        """As `TaskHandle.status`."""
        return self._portal.run(self._handle.status)

    @overload
    def result(self, *, returns: type[T], **options: Unpack[Options]) -> T: ...
    @overload
    def result(self, *, returns: Any = Any, **options: Unpack[Options]) -> Any: ...
    def result(self, *, returns: Any = Any, **options: Unpack[Options]) -> Any:
        """As `TaskHandle.result`."""
        return self._portal.run(lambda: self._handle.result(returns=returns, **relayed(options)))

    @overload
    def stream(self, *, returns: type[T], **options: Unpack[Options]) -> Generator[T, None, None]: ...

    @overload
    def stream(self, *, returns: Any = Any, **options: Unpack[Options]) -> Generator[Any, None, None]: ...

    def stream(self, *, returns: Any = Any, **options: Unpack[Options]) -> Generator[Any, None, None]:
        """As `TaskHandle.stream`."""
        return self._portal.iterate(self._handle.stream(returns=returns, **relayed(options)))

    def watch(self, after: int = 0, **options: Unpack[Options]) -> Generator[Update, None, None]:
        """As `TaskHandle.watch`."""
        return self._portal.iterate(self._handle.watch(after, **relayed(options)))

    def question(self) -> dict[str, Any]:
        """As `TaskHandle.question`."""
        return self._portal.run(self._handle.question)

    def answer(self, data: Any, question: str | None = None) -> dict[str, Any] | Any:
        """As `TaskHandle.answer`."""
        return self._portal.run(lambda: self._handle.answer(data, question))

    def signal(
        self, name: str, data: Any = None, *, idempotency_key: str | None = None
    ) -> dict[str, Any] | Any:
        """As `TaskHandle.signal`."""
        return self._portal.run(lambda: self._handle.signal(name, data, idempotency_key=idempotency_key))

    def steps(self) -> list[dict[str, Any]]:
        """As `TaskHandle.steps`."""
        return self._portal.run(self._handle.steps)

    def retry(self, from_step: str | None = None, *, idempotency_key: str | None = None) -> SyncTaskHandle:
        """As `TaskHandle.retry`."""
        handle = self._portal.run(lambda: self._handle.retry(from_step, idempotency_key=idempotency_key))
        return SyncTaskHandle(self._portal, handle)

    def cancel(self) -> dict[str, Any]:
        """As `TaskHandle.cancel`."""
        return self._portal.run(self._handle.cancel)

    def delete(self) -> None:
        """As `TaskHandle.delete`."""
        self._portal.run(self._handle.delete)


def relayed(options: Mapping[str, Any]) -> Any:
    return {name: _relayed(value) if name in _CALLBACKS else value for name, value in options.items()}


def _relayed(value: Any) -> Any:
    if isinstance(value, Mapping):  # secrets by origin
        return {origin: _relayed(secret) for origin, secret in value.items()}
    return _on_callers_thread(value) if callable(value) else value
