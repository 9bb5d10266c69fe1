"""The calling interface that `Client`, `TestClient` and `ctx.call` share."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, TypeVar, Unpack, overload

from agentserve.client.calls import payloads, results
from agentserve.client.calls.downloads import FileDownload, StoredFile, id_of
from agentserve.client.calls.following import Follower, OperationCall
from agentserve.client.calls.handles import TaskHandle
from agentserve.client.calls.routes import CallTarget, Locator
from agentserve.client.calls.skills import SkillCall
from agentserve.client.calls.tools import Tool, refuse_single_use, tools_of
from agentserve.client.calls.uploads import FileUpload
from agentserve.client.fleet import (
    BROADCAST_SECONDS,
    KEPT_SECONDS,
    Broadcast,
    Command,
    DeviceListing,
    DeviceReply,
    check_labels,
)
from agentserve.client.in_process import is_short, split
from agentserve.client.options import CALL_NAMES, ConversationOptions, Options, check_options
from agentserve.client.resolution import Resolution
from agentserve.client.uris import AgentUri
from agentserve.core.blobs import Blob
from agentserve.core.caller_files import Source
from agentserve.core.clock import Duration, unchecked_seconds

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

    async def send(
        self, uri: Uri, params: Any = None, *, ttl: Duration = KEPT_SECONDS, **options: Unpack[Options]
    ) -> None:
        """Leave a call for `device`, online or not. Returns once the broker has it, and nobody hears the outcome.

        It runs once, unless the device has not taken it within `ttl`.
        """
        await Command(self._locator, uri, params, self._options_for(options), self._max_message).leave(ttl)

    async def devices(
        self, uri: Uri, *, labels: Mapping[str, str] | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The records of an agent's devices that have all those labels, by name. Each says if it is `online`."""
        check_labels(labels)
        listing = DeviceListing(self._locator, uri, self._options_for(options), self._max_message)
        for record in await listing.run(labels):
            yield record

    def broadcast(
        self,
        uri: Uri,
        params: Any = None,
        *,
        labels: Mapping[str, str] | None = None,
        returns: Any = Any,
        **options: Unpack[Options],
    ) -> AsyncGenerator[DeviceReply, None]:
        """Call every device that has all those labels, and yield each one's result or problem as it comes.

        One that is offline, is lost, or is silent for `timeout` (30 s by default) has a problem. Closing the
        iterator cancels the calls that still run. Raises only if no device can have got the call.
        """
        check_labels(labels)
        given = self._options_for(options)
        if given.get("device") or given.get("wait_for_device"):
            raise TypeError("A broadcast is for the devices that are online. Choose among them with labels=.")
        # A client's callbacks could not tell the devices apart.
        silenced: Any = {name: None for name in given if name.startswith("on_")}
        if refused := [name for name in silenced if options.get(name)]:
            raise TypeError(f"A broadcast takes no {refused[0]}, which could not tell the devices apart.")
        given = given | silenced | {"timeout": given.get("timeout") or BROADCAST_SECONDS}
        return Broadcast(self._locator, uri, params, given, self._max_message).replies(labels, returns)

    async def tools(self, uri: Uri, **options: Unpack[Options]) -> list[Tool]:
        """An agent's skills as async callables, or the one that `uri` names. `options` hold for their calls."""
        refuse_single_use(options)

        async def call(skill: str, params: Mapping[str, Any]) -> Any:
            named: Options = {**options, "skill": skill}
            return await self.call(uri, params, **named)

        return tools_of(await self.resolve(uri, **options), call)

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
        filters = _named_in(uri, await listing.locate(), options)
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

    async def create_schedule(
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
            every=unchecked_seconds(every),
            cron=cron,
            at=at,
            tz=tz,
            overlap=overlap,
        )
        return schedule

    async def schedules(
        self, uri: Uri, *, owner: str | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[dict[str, Any], None]:
        """The caller's schedules at an agent, or at one of its skills. An operator may give an `owner`, or `*`."""
        listing = self._operation(uri, options, unlisted=owner is not None)
        filters = _named_in(uri, await listing.locate(), options)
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

    async def put_file(
        self,
        uri: Uri,
        source: Source,
        *,
        name: str | None = None,
        media_type: str | None = None,
        **options: Unpack[Options],
    ) -> Blob:
        """Upload bytes, the file at a path, an open file or what an iterator yields, to an agent's server.

        A `str` alone is a path. Returns once the bytes are durable. Also raises whatever the source raises.
        """
        upload = FileUpload(self._locator, uri, self._options_for(options), self._max_message)
        return await upload.send(source, name, media_type)

    async def get_file(self, uri: Uri, file: StoredFile, **options: Unpack[Options]) -> Blob:
        """A stored file's `Blob`, with a new `url` and none of its bytes. `file` is a Blob, its JSON or its id."""
        return await self._download(uri, options).describe(file)

    async def download_file(
        self,
        uri: Uri,
        file: StoredFile,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        **options: Unpack[Options],
    ) -> Blob:
        """Write a stored file to a path, which gets all of it, checked, or nothing. Also raises OSError."""
        download = self._download(uri, options)
        blob = await download.find(file)
        await download.save(Path(path), overwrite)
        return blob

    async def stream_file(
        self,
        uri: Uri,
        file: StoredFile,
        *,
        start: int = 0,
        end: int | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[bytes, None]:
        """A stored file's bytes in pieces, from `start` up to `end`. Only a whole file's SHA-256 is checked."""
        if start < 0 or (end is not None and end < 0):
            raise ValueError("start and end count bytes from the beginning, so neither is negative.")
        download = self._download(uri, options)
        await download.find(file)
        async with aclosing(download.pieces(start, end)) as pieces:
            async for piece in pieces:
                yield piece

    async def delete_file(self, uri: Uri, file: StoredFile, **options: Unpack[Options]) -> None:
        """Erase a stored file now, whatever holds it."""
        await self._operation(uri, options, unlisted=True).run("file.delete", file=id_of(file))

    async def whoami(self, uri: Uri, **options: Unpack[Options]) -> dict[str, Any]:
        """Who that server takes the caller for: its `subject`, `tenant` and `scopes`, and whether an `operator`."""
        caller: dict[str, Any] = await self._operation(uri, options, unlisted=True).run("caller.get")
        return caller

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

    def _download(self, uri: Uri, options: Options) -> FileDownload:
        return FileDownload(self._locator, uri, self._options_for(options), self._max_message)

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


def _named_in(uri: Uri, target: CallTarget, options: Options) -> dict[str, Any]:
    """A listing's filters. A skill counts only if the caller names it, and not as the agent's default."""
    names, _ = split(uri)
    named = names[-1:] == [target.skill] and (len(names) > 1 or is_short(uri))
    return {"agent": target.agent, "skill": target.skill if named else options.get("skill")}
