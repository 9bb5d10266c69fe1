"""The calling interface that `Client`, `TestClient` and `ctx.call` share."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Any, TypeVar, Unpack, overload

from agentserve.client.calls import results
from agentserve.client.calls.following import Follower, OperationCall
from agentserve.client.calls.handles import TaskHandle
from agentserve.client.calls.routes import Locator
from agentserve.client.calls.skills import SkillCall
from agentserve.client.in_process import is_short, split
from agentserve.client.options import CALL_NAMES, Options, check_options
from agentserve.client.resolution import Resolution
from agentserve.client.uris import AgentUri

T = TypeVar("T")
Uri = str | AgentUri


class Caller:
    """Calls agents. `params` is a mapping, a Pydantic model or a dataclass.

    Its methods raise the agent's Problem, a ResolutionError or Unreachable, and TypeError for an unknown option.
    """

    _known_options = CALL_NAMES

    def __init__(self, locator: Locator, defaults: Options, max_message: int) -> None:
        self._locator = locator
        self._max_message = max_message
        self._defaults = defaults

    @overload
    async def call(
        self, uri: Uri, params: Any = None, *, returns: type[T], **options: Unpack[Options]
    ) -> T: ...
    @overload
    async def call(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> Any: ...
    async def call(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> Any:
        """The skill's result, as the type `returns`, or its Problem raised. A task or a stream is read to its end."""
        call = self._begin(uri, params, options)
        return await results.gather(call, call.outputs(eventful=False), returns)

    @overload
    def stream(
        self, uri: Uri, params: Any = None, *, returns: type[T], **options: Unpack[Options]
    ) -> AsyncGenerator[T, None]: ...
    @overload
    def stream(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> AsyncGenerator[Any, None]: ...
    def stream(
        self, uri: Uri, params: Any = None, *, returns: Any = Any, **options: Unpack[Options]
    ) -> AsyncGenerator[Any, None]:
        """The skill's chunks, each as the type `returns`. Closing the iterator cancels the call. Raises as `call`."""
        call = self._begin(uri, params, options)
        return results.each(call, call.outputs(eventful=True), returns)

    async def submit(self, uri: Uri, params: Any = None, **options: Unpack[Options]) -> TaskHandle:
        """Run any skill as a task. Returns once the server has stored it. Raises as `call`."""
        call = self._begin(uri, params, options)
        task = await call.submit()
        kept = call.options.copy()
        kept["timeout"] = self._defaults.get("timeout")  # this one's was for the submit
        return self._handle(uri, task["id"], kept, submitted=call)

    def task(self, uri: Uri, task_id: str, **options: Unpack[Options]) -> TaskHandle:
        """The handle of an earlier task. `uri` names its agent, with or without a skill."""
        return self._handle(uri, task_id, self._options_for(options))

    async def tasks(
        self,
        uri: Uri,
        *,
        status: str | None = None,
        labels: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The records of the caller's tasks at an agent, or at one of its skills, newest first."""
        listing = self._operation(uri, options)
        target = await listing.locate()
        filters = {"agent": target.agent, "status": status, "labels": dict(labels) if labels else None}
        filters["skill"] = target.skill if target.skill and _names_skill(uri, target.skill) else None
        cursor = None
        while True:
            page = await listing.run("task.list", cursor=cursor, **filters)
            for task in page["tasks"]:
                yield task
            if (cursor := page.get("next")) is None:
                return

    async def resolve(self, uri: Uri, **options: Unpack[Options]) -> Resolution:
        """Where the URI leads, with the agent's descriptor. Nothing is called. Raises a ResolutionError."""
        lookup = self._operation(uri, options)
        return await lookup.within(self._locator.resolve(uri, lookup.options, lookup.keyring))

    def _options_for(self, given: Options, defaults: Options | None = None) -> Options:
        defaults = self._defaults if defaults is None else defaults
        if not given:
            return defaults
        check_options(given, self._known_options)
        merged = defaults | given
        if (common := defaults.get("meta")) and "meta" in given:
            merged["meta"] = {**common, **(given["meta"] or {})}
        return merged

    def _handle(
        self, uri: Uri, task_id: str, kept: Options, submitted: SkillCall | None = None
    ) -> TaskHandle:
        streams, emits = (submitted.streams, submitted.emits) if submitted else (False, None)

        def follow(given: Options, reached: bool) -> Follower:
            options = self._options_for(given, kept)
            follower = Follower(self._locator, uri, options, self._max_message, task_id, reached)
            follower.streams, follower.emits = streams, emits
            return follower

        return TaskHandle(uri, task_id, follow, known=submitted is not None)

    def _operation(self, uri: Uri, options: Options) -> OperationCall:
        return OperationCall(self._locator, uri, self._options_for(options), self._max_message)

    def _begin(self, uri: Uri, params: Any, options: Options) -> SkillCall:
        return SkillCall(self._locator, uri, params, self._options_for(options), self._max_message)


def _names_skill(uri: Uri, skill: str) -> bool:
    """Whether the URI itself names the skill, which may otherwise be just the agent's default."""
    names, _ = split(uri)
    return names[-1:] == [skill] and (len(names) > 1 or is_short(uri))
