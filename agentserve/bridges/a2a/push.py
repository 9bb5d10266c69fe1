"""Push notifications, as webhooks of a style of their own."""

from __future__ import annotations

from agentserve.bridges.a2a.callers import A2aCaller
from agentserve.bridges.a2a.conversions import legacy_task
from agentserve.bridges.a2a.requests import NamedPush, PushConfig, PushListing
from agentserve.bridges.a2a.tasks import Tasks
from agentserve.client.foreign.a2a_errors import refusal
from agentserve.client.foreign.a2a_parts import Json
from agentserve.core.calls import FINAL_EVENTS, Call, Emit
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.storage.contract import Logged
from agentserve.tasks.record import Task, Webhook
from agentserve.tasks.webhooks.service import Webhooks

_STYLE, _LEGACY_STYLE = "a2a", "a2a-0.3"
_TOKEN = "x-a2a-notification-token"


class Push:
    def __init__(self, webhooks: Webhooks, tasks: Tasks) -> None:
        self._webhooks = webhooks
        self._tasks = tasks
        webhooks.styles |= {_STYLE: self._payload, _LEGACY_STYLE: self._legacy_payload}

    @property
    def enabled(self) -> bool:
        return bool(self._webhooks.origins)

    def require(self) -> None:
        if not self.enabled:
            detail = "This server sends no push notifications. Allow receivers with --webhook-origins."
            raise refusal("push-not-supported", detail)

    async def hook(self, config: PushConfig, task_id: str, legacy: bool) -> Webhook:
        """Its headers are stored encrypted. A config without an id takes the task's, as in the SDK."""
        headers = {} if legacy else {"content-type": "application/a2a+json"}
        if config.token:
            headers[_TOKEN] = config.token
        if (given := config.authentication) and given.credentials:
            headers["authorization"] = f"{given.scheme or 'Bearer'} {given.credentials}"
        style = _LEGACY_STYLE if legacy else _STYLE
        return await self._webhooks.new(config.url, id=config.id or task_id, style=style, headers=headers)

    async def create(self, caller: A2aCaller, config: PushConfig) -> Json:
        async def work(call: Call, emit: Emit) -> Json:
            task = await self._tasks.owned(caller, call, config.task_id)
            hook = await self.hook(config, task.id, caller.legacy)
            await self._webhooks.attach(task.id, hook)
            return self._config(task, hook)

        self.require()
        return await caller.work("task.a2a.push", work)

    async def get(self, caller: A2aCaller, named: NamedPush) -> Json:
        for config in (await self.list(caller, named))["configs"]:
            if config["id"] == named.id:
                return config  # type: ignore[no-any-return]
        raise Problem.of("task-not-found", f"The task has no push notification config {quoted(named.id)}.")

    async def list(self, caller: A2aCaller, named: PushListing | NamedPush) -> Json:
        self.require()
        task = await self._tasks.find(caller, named.task_id)
        ours = (hook for hook in task.webhooks if hook.style in (_STYLE, _LEGACY_STYLE))
        return {"configs": [self._config(task, hook) for hook in ours], "nextPageToken": ""}

    async def delete(self, caller: A2aCaller, named: NamedPush) -> Json:
        async def work(call: Call, emit: Emit) -> Json:
            task = await self._tasks.owned(caller, call, named.task_id)
            await self._webhooks.detach(task.id, named.id)
            return {}

        self.require()
        return await caller.work("task.a2a.push", work)

    def _config(self, task: Task, hook: Webhook) -> Json:
        """The credentials are never shown again."""
        headers = self._webhooks.headers(hook)
        config: Json = {"id": hook.id, "taskId": task.id, "url": hook.url}
        if _TOKEN in headers:
            config["token"] = headers[_TOKEN]
        if "authorization" in headers:
            config["authentication"] = {"scheme": headers["authorization"].partition(" ")[0]}
        return config

    async def _payload(self, task: Task, event: Logged) -> bytes | None:
        """One update for each event. The last is the whole task, as it has both a result and a status."""
        if event.kind in FINAL_EVENTS:
            return jsontext.dumps({"task": await self._tasks.snapshot(task, history=0)})
        timeline = self._tasks.timeline(task)
        timeline.begun = event.kind == "chunk" and await self._follows_chunk(task, event.seq)
        updates = timeline.apply(event)
        return jsontext.dumps(updates[0]) if updates else None

    async def _legacy_payload(self, task: Task, event: Logged) -> bytes | None:
        """0.3 is sent the task as it is now, whenever its state changes."""
        stale = task.finished and event.kind not in FINAL_EVENTS
        if stale or event.kind not in ("status", "ask", *FINAL_EVENTS):
            return None
        return jsontext.dumps(legacy_task(await self._tasks.snapshot(task, history=0)))

    async def _follows_chunk(self, task: Task, seq: int) -> bool:
        for earlier in range(seq - 1, 0, -1):
            for event in await self._tasks.repository.events(task.id, earlier - 1, 1):
                if event.kind in ("chunk", "restarted"):
                    return event.kind == "chunk"
        return False
