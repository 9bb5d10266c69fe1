"""A task's log, told as A2A's task and its updates. Nothing here waits or touches a store."""

from __future__ import annotations

import contextlib

from agentserve.bridges.a2a.outputs import Outputs, chat_parts
from agentserve.bridges.a2a.requests import digest
from agentserve.bridges.waiting import approval_message, waiting_message
from agentserve.client.foreign.a2a_parts import Json, as_emitted, spelled
from agentserve.conversations.replies import Piece, Reply, reply_id
from agentserve.core.values import jsontext
from agentserve.storage.contract import Logged
from agentserve.tasks.lifecycle import timestamp
from agentserve.tasks.record import Task

SESSION_LABEL = "session.id"
TEXT_LABEL = "a2a.text"  # the caller takes text but no JSON

STATES = {
    "queued": "TASK_STATE_SUBMITTED",
    "running": "TASK_STATE_WORKING",
    "input-required": "TASK_STATE_INPUT_REQUIRED",
    "succeeded": "TASK_STATE_COMPLETED",
    "failed": "TASK_STATE_FAILED",
    "cancelled": "TASK_STATE_CANCELED",
}
_TRUNCATED = "The output outgrew the task's log (max_task_log), so its end is missing."


def context_of(task: Task) -> str:
    """A task that was started on another transport may have no session."""
    return task.labels.get(SESSION_LABEL) or task.id


class Timeline:
    """A task's output is the artifact `result`, with a part for each chunk.

    Where a skill has both chunks and a result, the chunks are an artifact of their own, `chunks`.
    """

    def __init__(self, task: Task, outputs: Outputs) -> None:
        self.seq = 0
        self.begun = False  # the artifact that takes chunks has some
        self.keeping = True  # parts and questions, for a snapshot; a stream has no more need of them
        self.questions: dict[str, Json] = {}
        self.answered: list[str] = []
        self.task = task
        self._outputs = outputs
        self._ids = {"taskId": task.id, "contextId": context_of(task)}
        self._parts: dict[str, list[Json]] = {}  # by artifact
        self._truncated = False
        self._status = _status("queued", task.created)
        self._waiting: Json | None = None  # the status in its place, while the task waits

    def snapshot(self, history: list[Json] | None = None, artifacts: bool = True) -> Json:
        task: Json = {
            "id": self.task.id,
            "contextId": self._ids["contextId"],
            "status": self._waiting or self._status,
        }
        if artifacts and (kept := self._kept()):
            task["artifacts"] = [self._artifact(name, parts) for name, parts in kept.items()]
        if history:
            task["history"] = [message | self._ids for message in history]
        return task | {
            "metadata": {"skill": self.task.skill} | ({"truncated": True} if self._truncated else {})
        }

    def apply(self, event: Logged) -> list[Json]:
        """The updates that the next event makes."""
        self.seq = event.seq
        if event.kind == "chunk":
            return self._add(event, last=False)
        if event.kind == "result":
            last = self._add(event, last=True) if event.data != b"null" else []
            return [*last, self._enter("succeeded", event, _TRUNCATED if self._truncated else None)]
        facts = spelled(jsontext.loads(event.data))[0]
        match event.kind:
            case "status":
                return [self._enter(facts["status"], event)]
            case "error":
                cancelled = self.task.status == "cancelled"
                return [
                    self._enter("cancelled" if cancelled else "failed", event, facts["detail"], problem=facts)
                ]
            case "ask" if "scope" in facts:
                return [self._enter("running", event, approval_message(facts), approval=facts)]
            case "ask":
                update = self._enter("input-required", event, facts["text"], question=facts)
                if self.keeping:
                    self.questions[facts["id"]] = self._status["message"]
                return [update]
            case "answered" if self.keeping and facts["question"] in self.questions:
                self.answered.append(facts["question"])
            case "progress" if self._status["state"] != STATES["input-required"]:
                done = f"{facts['done']}" + ("" if facts["total"] is None else f" of {facts['total']}")
                return [self._enter("running", event, facts["message"] or done, progress=facts)]
            case "restarted":  # the next chunk does not append, so it replaces the earlier ones
                self._forget_output()
            case "truncated":
                self._truncated = True
                return [self._enter("running", event, _TRUNCATED, truncated=facts)]
        return []

    def note_waiting(self) -> list[Json]:
        """The update for a wait that has begun or ended. The log has no event for either."""
        task, before = self.task, self._waiting
        self._waiting = None
        if task.waiting and task.question is None and self.seq == task.seq:
            waiting = task.waiting | {"until": task.waiting["until"] and timestamp(task.waiting["until"])}
            text = waiting_message(waiting)
            message = self._message(f"{self.seq}-{digest(text)[:8]}", text, {"waiting": waiting})
            self._waiting = _status("running", task.updated) | {"message": message}
        if self._waiting == before:
            return []
        return [{"statusUpdate": {**self._ids, "status": self._waiting or self._status}}]

    def _message(self, suffix: object, text: str, metadata: Json) -> Json:
        message = {"messageId": f"{self.task.id}-{suffix}", **self._ids, "role": "ROLE_AGENT"}
        return message | {"parts": [{"text": text}], "metadata": metadata}

    def _artifact(self, name: str, parts: list[Json]) -> Json:
        artifact = {"artifactId": name, "name": self.task.skill, "parts": parts}
        return as_emitted(artifact) if name == "chunks" else artifact

    def _kept(self) -> dict[str, list[Json]]:
        return self._parts

    def _forget_output(self) -> None:
        self._parts, self.begun, self._truncated = {}, False, False

    def _add(self, event: Logged, last: bool) -> list[Json]:
        emitted = self._outputs.emitted
        name, outputs = ("chunks", emitted) if emitted and not last else ("result", self._outputs)
        parts = outputs.parts(event.data, TEXT_LABEL in self.task.labels)
        if self.keeping:
            self._parts.setdefault(name, []).extend(parts)
        return [self._update(name, parts, self.begun and not (emitted and last), last)]

    def _update(self, name: str, parts: list[Json], append: bool, last: bool) -> Json:
        self.begun = True
        artifact = self._artifact(name, parts)
        return {"artifactUpdate": {**self._ids, "artifact": artifact, "append": append, "lastChunk": last}}

    def _enter(self, status: str, event: Logged, text: str | None = None, **metadata: Json) -> Json:
        self._status, self._waiting = _status(status, event.at), None
        if text is not None:
            self._status["message"] = self._message(event.seq, text, metadata)
        return {"statusUpdate": {**self._ids, "status": self._status}}


class ChatTimeline(Timeline):
    """The artifact `result` is the reply. It is streamed in pieces, and a snapshot has each part whole."""

    def __init__(self, task: Task, outputs: Outputs) -> None:
        super().__init__(task, outputs)
        self._reply = Reply(reply_id(task.id))

    def _kept(self) -> dict[str, list[Json]]:
        parts = self._as_parts(self._reply.parts())
        return {"result": parts} if parts else {}

    def _forget_output(self) -> None:
        super()._forget_output()
        self._reply = Reply(self._reply.id)

    def _add(self, event: Logged, last: bool) -> list[Json]:
        parts = []
        with contextlib.suppress(ValueError):  # from a version in which it was no chat
            parts = self._as_parts(self._reply.finish(event.data) if last else [self._reply.add(event.data)])
        return [self._update("result", parts, self.begun, last)] if parts else []

    def _as_parts(self, pieces: list[Piece]) -> list[Json]:
        return chat_parts(pieces, TEXT_LABEL in self.task.labels)


def _status(status: str, moment: float) -> Json:
    return {"state": STATES[status], "timestamp": timestamp(moment)}
