"""The calling interface that `Client`, `TestClient` and `ctx.call` share."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from datetime import datetime, timedelta
from typing import Any, Literal, TypeVar, Unpack, overload

from agentserve.client.calls import payloads, results
from agentserve.client.calls.following import Follower, OperationCall
from agentserve.client.calls.handles import TaskHandle
from agentserve.client.calls.routes import CallTarget, Locator
from agentserve.client.calls.skills import SkillCall
from agentserve.client.in_process import is_short, split
from agentserve.client.options import CALL_NAMES, ConversationOptions, Options, check_options
from agentserve.client.resolution import Resolution
from agentserve.client.uris import AgentUri
from agentserve.core.clock import Duration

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
        owner: str | None = None,
        parent: str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The records of the caller's tasks at an agent, or at one of its skills, newest first.

        An operator may give another `owner`, or `*`. `since` and `until` bound the time of creation.
        """
        listing = self._operation(uri, options, unlisted=owner is not None or parent is not None)
        filters = _named_in(uri, await listing.locate())
        filters |= {"status": status, "labels": dict(labels) if labels else None}
        # The first release ignores these, and would pass off all the caller's tasks as the ones asked for.
        newer = {"owner": owner, "parent": parent, "since": since, "until": until}
        required = [name for name, value in newer.items() if value is not None]
        async with aclosing(listing.listed("task.list", "tasks", required, **filters, **newer)) as tasks:
            async for task in tasks:
                yield task

    def questions(self, uri: Uri, **options: Unpack[Options]) -> AsyncGenerator[dict[str, Any], None]:
        """The open questions that the caller may answer, at every agent of that server. Each names its `task`."""
        return self._operation(uri, options, unlisted=True).listed("question.list", "questions")

    async def schedule(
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
        """Have a `schedulable` skill run by itself. Give one of `cron`, `every` and `at`.

        Returns the schedule's record. Making the same one again renews it.
        """
        operation = self._operation(uri, options)
        operation.key = operation.meta.get("idempotency-key")
        text = payloads.encode_params({} if params is None else params, self._max_message)
        target = await operation.locate()
        schedule: dict[str, Any] = await operation.run(
            "schedule.create",
            agent=target.agent,
            skill=target.skill,
            params=payloads.with_query(text, target) if target.query else text,
            every=every.total_seconds() if isinstance(every, timedelta) else every,
            cron=cron,
            at=at,
            tz=tz,
            overlap=overlap,
        )
        return schedule

    async def schedules(
        self, uri: Uri, *, owner: str | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The caller's schedules at an agent, or at one of its skills. An operator may give `owner="*"`."""
        listing = self._operation(uri, options, unlisted=owner is not None)
        filters = _named_in(uri, await listing.locate())
        async with aclosing(listing.listed("schedule.list", "schedules", owner=owner, **filters)) as listed:
            async for schedule in listed:
                yield schedule

    async def get_schedule(self, uri: Uri, schedule_id: str, **options: Unpack[Options]) -> dict[str, Any]:
        """A schedule's record, with its `next` firing and its latest `task`."""
        operation = self._operation(uri, options, unlisted=True)
        schedule: dict[str, Any] = await operation.run("schedule.get", schedule=schedule_id)
        return schedule

    async def delete_schedule(self, uri: Uri, schedule_id: str, **options: Unpack[Options]) -> None:
        """Erase a schedule. The tasks that it has made go on."""
        await self._operation(uri, options, unlisted=True).run("schedule.delete", schedule=schedule_id)

    async def conversations(
        self, uri: Uri, *, owner: str | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The caller's conversations with an agent, latest first. An operator may give an `owner`, or `*`."""
        listing = self._operation(uri, options, unlisted=owner is not None)
        agent = (await listing.locate()).agent
        async with aclosing(
            listing.listed("conversation.list", "conversations", agent=agent, owner=owner)
        ) as listed:
            async for conversation in listed:
                yield conversation

    async def get_conversation(
        self, uri: Uri, conversation_id: str, **options: Unpack[ConversationOptions]
    ) -> dict[str, Any]:
        """A conversation's record, with the `task` of the turn under way. An operator also gets its `state`."""
        operation, named = await self._about_conversation(uri, conversation_id, options)
        conversation: dict[str, Any] = await operation.run("conversation.get", **named)
        return conversation

    async def messages(
        self, uri: Uri, conversation_id: str, **options: Unpack[ConversationOptions]
    ) -> AsyncGenerator[dict[str, Any], None]:
        """A conversation's messages, oldest first."""
        operation, named = await self._about_conversation(uri, conversation_id, options)
        async with aclosing(operation.listed("conversation.messages", "messages", **named)) as listed:
            async for message in listed:
                yield message

    async def delete_conversation(
        self, uri: Uri, conversation_id: str, **options: Unpack[ConversationOptions]
    ) -> None:
        """Erase a conversation's state and messages, stopping its turns."""
        operation, named = await self._about_conversation(uri, conversation_id, options)
        await operation.run("conversation.delete", **named)

    async def erase_me(self, uri: Uri, **options: Unpack[Options]) -> None:
        """Erase all that is stored for the caller, at every agent of that server. After a `timeout`, call again."""
        await self._operation(uri, options, unlisted=True).run("caller.erase")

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

        def follow(task: str, given: Options, reached: bool) -> Follower:
            options = self._options_for(given, kept)
            follower = Follower(self._locator, uri, options, self._max_message, task, reached)
            follower.streams, follower.emits = streams, emits
            return follower

        return TaskHandle(uri, task_id, follow, known=submitted is not None)

    def _operation(self, uri: Uri, options: Options, unlisted: bool = False) -> OperationCall:
        operation = OperationCall(self._locator, uri, self._options_for(options), self._max_message)
        operation.tries_unlisted = unlisted
        return operation

    async def _about_conversation(
        self, uri: Uri, conversation_id: str, given: ConversationOptions
    ) -> tuple[OperationCall, dict[str, Any]]:
        """With its operands. Over HTTP they go in a body, so that the id stays out of proxies' logs."""
        options: Any = dict(given)
        named = {name: options.pop(name, None) for name in ("owner", "issuer", "tenant")}
        operation = self._operation(uri, options, unlisted=named["owner"] is not None)
        agent = (await operation.locate()).agent
        return operation, {"conversation": str(conversation_id), "agent": agent, **named}

    def _begin(self, uri: Uri, params: Any, options: Options) -> SkillCall:
        return SkillCall(self._locator, uri, params, self._options_for(options), self._max_message)


def _named_in(uri: Uri, target: CallTarget) -> dict[str, Any]:
    """A listing's filters. A skill counts only if the URI itself names it, and not as the agent's default."""
    names, _ = split(uri)
    named = names[-1:] == [target.skill] and (len(names) > 1 or is_short(uri))
    return {"agent": target.agent, "skill": target.skill if named else None}
