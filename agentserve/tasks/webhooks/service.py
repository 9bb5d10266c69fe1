"""Takes on webhooks for tasks, and turns their events into signed requests."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import orjson

from agentserve.core import meta
from agentserve.core.calls import Call, Emit, Event, Handler
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.ports import Service
from agentserve.core.problems import Problem, SetupError, quoted
from agentserve.storage.contract import Logged, StoreError
from agentserve.tasks.lifecycle import timestamp
from agentserve.tasks.record import Change, Task, Webhook
from agentserve.tasks.repository import TaskRepository, refusing_outages, task_not_found
from agentserve.tasks.webhooks.keys import Keys, new_secret
from agentserve.tasks.webhooks.origins import AllowedOrigins, Origin
from agentserve.tasks.webhooks.sender import Failure, Retries, Sender

log = logging.getLogger("agentserve")

MOST_PER_TASK = 10
_MOST_HEADER_TEXT = 8192
_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
_OURS = re.compile(r"webhook-.*|proxy-.*|host|connection|upgrade|expect|te|content-length|transfer-encoding")
# The JSON body for one event, or None to pass over it. The task is as it is now, not as it was then.
Style: TypeAlias = Callable[[Task, Logged], Awaitable[bytes | None]]


async def event_payload(task: Task, event: Logged) -> bytes:
    members = {
        "type": f"task.{event.kind}",
        "timestamp": timestamp(event.at),
        "task": task.id,
        "agent": task.agent,
        "skill": task.skill,
        "seq": event.seq,
        "data": orjson.Fragment(event.data),  # so that no number is read and written again
    }
    return orjson.dumps(members)


class WebhookPoster(Protocol):
    """The way out, through the address guard."""

    async def check(self, origin: Origin) -> None:
        """Raise a Problem if the origin is at an address that may not be dialled."""

    async def post(self, url: str, headers: Mapping[str, str], body: bytes) -> tuple[int, str]:
        """The reply's status and Retry-After. Raises OSError, in words without the URL, if none came."""


class Webhooks(Service):
    """`runtime.services["webhooks"]`. A bridge adds to `styles`, then uses `new` and `attach`.

    `publish_secret` is told the secret that the store shares, which is used where `secrets` is empty.
    `with_urls` gives an event's stored files new URLs, for each try.
    """

    def __init__(
        self,
        repository: TaskRepository,
        network: WebhookPoster,
        *,
        origins: AllowedOrigins,
        secrets: Sequence[str],
        publish_secret: Callable[[str], None],
        with_urls: Callable[[Task, bytes], Awaitable[bytes]],
        retries: Retries,
        timeout: float,
    ) -> None:
        self.origins = origins  # false while webhooks are off
        self.styles: dict[str, Style] = {"events": event_payload}
        self._repository = repository
        self._network = network
        self._given_keys = Keys(secrets) if secrets else None
        self._publish_secret = publish_secret
        self._with_urls = with_urls
        self._retries = retries
        self._timeout = timeout
        self._sender: Sender | None = None

    async def start(self) -> None:
        if self.origins:
            self._keys = self._given_keys or await self._shared_keys()
            self._sender = Sender(self._repository, self._deliver, self._retries, self._timeout)

    async def close(self) -> None:
        if self._sender is not None:
            await self._sender.close()

    async def prepare(self, call: Call, task: Task) -> None:
        """Gives a task that is about to be stored the webhook that its caller named."""
        if url := call.meta.get("webhook", "").strip():
            task.webhooks.append(await self.new(url))

    async def new(
        self,
        url: str,
        *,
        id: str | None = None,
        style: str = "events",
        headers: Mapping[str, str] | None = None,
    ) -> Webhook:
        """A checked webhook, not yet on any task. Raises the Problem for whoever asked for it."""
        origin = self.origins.check(url)
        if style not in self.styles:
            raise ValueError(f"No webhook style {style!r} is registered.")
        sealed = self._keys.seal(_checked(headers)) if headers else None
        await self._network.check(origin)
        return Webhook(id or os.urandom(8).hex(), url, style, sealed)

    def headers(self, hook: Webhook) -> dict[str, str]:
        """The webhook's own headers, decrypted, with their names in lower case."""
        return self._keys.unseal(hook.credentials) if hook.credentials else {}

    async def attach(self, task_id: str, hook: Webhook) -> None:
        """Add it to a stored task, or replace the one with its id. Check the task's owner first.

        It gets the events from now on; on a finished task, the last one.
        """

        def add(change: Change) -> bool:
            task = change.task
            others = [other for other in task.webhooks if other.id != hook.id]
            if len(others) >= MOST_PER_TASK:
                raise Problem.of("conflict", f"A task can have {MOST_PER_TASK} webhooks. Remove one first.")
            replaced = (other.cursor for other in task.webhooks if other.id == hook.id)
            hook.cursor = next(replaced, task.seq - task.finished)
            task.webhooks = [*others, hook]
            return True

        await self._edit(task_id, add)

    async def detach(self, task_id: str, hook_id: str) -> None:
        """Does nothing if the task has no such webhook."""

        def remove(change: Change) -> bool:
            before = change.task.webhooks
            change.task.webhooks = [hook for hook in before if hook.id != hook_id]
            return change.task.webhooks != before

        await self._edit(task_id, remove)

    async def _edit(self, task_id: str, edit: Callable[[Change], bool]) -> None:
        with refusing_outages():
            if await self._repository.update(task_id, edit) is None:
                raise task_not_found()

    async def _shared_keys(self) -> Keys:
        try:
            secret = (
                await self._repository.store.setdefault("webhook-secret", new_secret().encode())
            ).decode()
        except StoreError as error:
            raise SetupError(
                f"The webhook secret cannot be stored ({error}). Give --webhook-secret."
            ) from None
        self._publish_secret(secret)
        return Keys([secret])

    async def _deliver(self, task: Task, hook: Webhook, event: Logged) -> Failure | None:
        # What this process cannot send is retried, since another replica, or the next deploy, may be able to.
        try:
            async with asyncio.timeout(self._timeout):
                origin = self.origins.check(hook.url)
                if hook.style not in self.styles:
                    return Failure(f"its style {quoted(hook.style)} is not known here")
                event = event._replace(data=await self._with_urls(task, event.data))
                if (body := await self.styles[hook.style](task, event)) is None:
                    return None
                # A webhook's id may be a caller's text, and a message's id must be fit for a header.
                message_id = f"msg_{task.id}_{hashlib.sha256(hook.id.encode()).hexdigest()[:16]}_{event.seq}"
                headers = {"content-type": "application/json", **self.headers(hook)}
                headers |= self._keys.sign(message_id, time.time(), body)
                status, retry_after = await self._network.post(hook.url, headers, body)
        except TimeoutError:
            return Failure(f"no reply came in {self._timeout:g} s (--webhook-timeout)")
        except (Problem, OSError, ValueError, StoreError) as error:
            return Failure(str(error).rstrip("."))
        except Exception:
            log.exception("The webhook style %s failed.", quoted(hook.style))
            return Failure("its body could not be written")
        if 200 <= status < 300:
            return None
        return Failure(f"{origin} answered {status}", meta.retry_after(retry_after), status == 410)


def only_for_tasks(skill: CompiledSkill, inner: Handler) -> Handler:
    """A stage. The caller of a direct call would wait for ever for its webhook."""

    def handle(call: Call, emit: Emit) -> Awaitable[Event]:
        named = "webhook" in call.meta and call.meta["webhook"].strip()
        if named and not meta.asks_for_task(call.meta):
            detail = "Only a task has a webhook. Add `Prefer: respond-async`, or drop the webhook."
            raise Problem.of("malformed", detail, started=False)
        return inner(call, emit)

    return inner if skill.task else handle


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    lowered = {name.lower(): value for name, value in headers.items()}
    for name, value in lowered.items():
        if not _HEADER_NAME.fullmatch(name) or _OURS.fullmatch(name):
            raise Problem.of("malformed", f"A webhook cannot have the header {quoted(name)}.")
        if not _HEADER_VALUE.fullmatch(value):
            raise Problem.of("malformed", f"The webhook's header {quoted(name)} must be one line of ASCII.")
    if sum(len(name) + len(value) for name, value in lowered.items()) > _MOST_HEADER_TEXT:
        raise Problem.of("too-large", f"A webhook's headers can hold {_MOST_HEADER_TEXT} characters.")
    return lowered
