"""The blocking client."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any, Self, TypeVar, Unpack, overload

from agentserve.client.caller import Caller, Uri
from agentserve.client.client import Arguments, Client
from agentserve.client.handles import TaskHandle
from agentserve.client.messages import Update
from agentserve.client.options import Options
from agentserve.client.portal import Portal, on_callers_thread
from agentserve.client.resolution import Resolution

T = TypeVar("T")

_CALLBACKS = ("on_progress", "on_ask", "on_task", "on_restart", "token", "api_key")


class SyncCaller:
    """Each method is `Client`'s of the same name. Callbacks run on the thread that made the call."""

    def __init__(self, portal: Portal, caller: Caller) -> None:
        self._portal = portal
        self._caller = caller

    @overload
    def call(self, uri: Uri, params: Any = None, *, returns: type[T], **options: Unpack[Options]) -> T: ...
    @overload
    def call(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> Any: ...
    def call(self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]) -> Any:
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
        return self._portal.iterate(self._caller.stream(uri, params, returns=returns, **relayed(options)))

    def submit(self, uri: Uri, params: Any = None, **options: Unpack[Options]) -> SyncTaskHandle:
        handle = self._portal.run(lambda: self._caller.submit(uri, params, **relayed(options)))
        return SyncTaskHandle(self._portal, handle)

    def task(self, uri: Uri, task_id: str, **options: Unpack[Options]) -> SyncTaskHandle:
        return SyncTaskHandle(self._portal, self._caller.task(uri, task_id, **relayed(options)))

    def tasks(
        self,
        uri: Uri,
        *,
        status: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> Generator[dict[str, Any], None, None]:
        return self._portal.iterate(self._caller.tasks(uri, status=status, labels=labels, **relayed(options)))

    def resolve(self, uri: Uri, **options: Unpack[Options]) -> Resolution:
        return self._portal.run(lambda: self._caller.resolve(uri, **relayed(options)))


class SyncClient(SyncCaller):
    """`Client` for code that blocks, with the same arguments. Threads may share one."""

    def __init__(self, **settings: Unpack[Arguments]) -> None:
        self._client = Client(**relayed(settings))
        super().__init__(Portal(), self._client)

    def close(self) -> None:
        if not self._portal.closed:
            try:
                self._portal.run(self._client.aclose)
            finally:
                self._portal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SyncTaskHandle:
    """Each method is `TaskHandle`'s of the same name."""

    def __init__(self, portal: Portal, handle: TaskHandle) -> None:
        self.id = handle.id
        self.uri = handle.uri
        self._portal = portal
        self._handle = handle

    def __repr__(self) -> str:
        return f"SyncTaskHandle({self.id!r})"

    def info(self) -> dict[str, Any]:
        return self._portal.run(self._handle.info)

    def status(self) -> str:
        return self._portal.run(self._handle.status)

    @overload
    def result(self, *, returns: type[T], **options: Unpack[Options]) -> T: ...
    @overload
    def result(self, *, returns: Any = Any, **options: Unpack[Options]) -> Any: ...
    def result(self, *, returns: Any = Any, **options: Unpack[Options]) -> Any:
        return self._portal.run(lambda: self._handle.result(returns=returns, **relayed(options)))

    def stream(self, *, returns: Any = Any, **options: Unpack[Options]) -> Generator[Any, None, None]:
        return self._portal.iterate(self._handle.stream(returns=returns, **relayed(options)))

    def events(self, after: int = 0, **options: Unpack[Options]) -> Generator[Update, None, None]:
        return self._portal.iterate(self._handle.events(after, **relayed(options)))

    def answer(self, data: Any, question: str | None = None) -> dict[str, Any]:
        return self._portal.run(lambda: self._handle.answer(data, question))

    def cancel(self) -> dict[str, Any]:
        return self._portal.run(self._handle.cancel)

    def delete(self) -> None:
        self._portal.run(self._handle.delete)


def relayed(options: Mapping[str, Any]) -> Any:
    return {
        name: on_callers_thread(value) if name in _CALLBACKS and callable(value) else value
        for name, value in options.items()
    }
