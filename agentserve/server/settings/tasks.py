"""The settings of tasks, their store and their webhooks."""

from __future__ import annotations

import os

from pydantic import Field, field_validator

from agentserve.server.settings.types import Count, Seconds, SettingsGroup, Several
from agentserve.tasks.record import Policy

_DEFAULT = Policy()


class TaskSettings(SettingsGroup):
    store: str | None = Field(
        None,
        repr=False,
        description="Where tasks are kept: sqlite:///FILE, postgresql://HOST/DATABASE or redis://HOST. "
        "Default: the state folder.",
    )
    lease: Seconds = Field(_DEFAULT.lease, description="Seconds before a dead worker's tasks are taken over.")
    task_attempts: Count = Field(
        _DEFAULT.task_attempts, description="Crashes that a resumable task may meet at one point."
    )
    task_concurrency: Count = Field(
        _DEFAULT.task_concurrency, description="Tasks that a worker runs at once."
    )
    max_queued_tasks: Count = Field(
        _DEFAULT.max_queued_tasks, description="Queued tasks, not counting children; more get 503."
    )
    max_queued_per_caller: int | None = Field(
        None, gt=0, description="Queued tasks of one caller. Default: three times the room that is left."
    )
    max_queued_per_tenant: int | None = Field(
        None, gt=0, description="Queued tasks of one tenant. Default: nine times the room that is left."
    )
    max_task_log: Count = Field(_DEFAULT.max_task_log, description="Bytes of events logged for one task.")
    max_task_steps: Count = Field(_DEFAULT.max_task_steps, description="Steps, waits and calls of one task.")
    max_task_children: Count = Field(_DEFAULT.max_task_children, description="Children of one task.")
    max_task_signals: Count = Field(
        _DEFAULT.max_task_signals, description="Signals that are kept for a task until it takes them."
    )
    task_retention: Seconds = Field(_DEFAULT.task_retention, description="Seconds a finished task is kept.")
    question_timeout: Seconds = Field(
        _DEFAULT.question_timeout, description="Seconds before a task's question expires, unless it says."
    )
    park_after: Seconds = Field(_DEFAULT.park_after, description="Seconds a resumable task waits in memory.")
    local_operator: bool = Field(
        False,
        description="Count every caller as one operator, if only this machine can call and none has credentials.",
    )
    idempotency_retention: Seconds = Field(
        _DEFAULT.idempotency_retention, description="Seconds an Idempotency-Key is remembered."
    )
    max_schedules_per_caller: Count = Field(100, description="Schedules that one caller may have.")
    min_schedule_interval: Seconds = Field(
        60, description="The fewest seconds between two firings of a caller's schedule."
    )


class ConversationSettings(SettingsGroup):
    conversation_retention: Seconds = Field(
        90 * 24 * 3600, description="Seconds a conversation is kept after its last turn."
    )
    max_conversation: Count = Field(
        64 * 1024 * 1024, description="Bytes of one conversation's messages and state."
    )
    max_conversations_per_caller: Count = Field(10_000, description="Conversations that one caller may have.")
    max_anonymous_conversations: Count = Field(
        1_000_000, description="Conversations that all anonymous callers may have together."
    )
    max_waiting_turns: Count = Field(256, description="Turns that may wait in one conversation.")
    memory_retention: Seconds = Field(
        365 * 24 * 3600,
        description="Seconds a caller's ctx.memory at an agent is kept after its last change.",
    )
    max_memory_keys: Count = Field(1000, description="Keys in one caller's ctx.memory at one agent.")
    max_memory_value: Count = Field(64 * 1024, description="Bytes of one key and its value in ctx.memory.")


class FileSettings(SettingsGroup):
    files: str | None = Field(
        None, description="Where files are kept: a folder or s3://BUCKET/PREFIX. Default: the state folder."
    )
    max_file: Count = Field(5 * 1024**3, description="Bytes of one stored file.")
    max_files_per_caller: Count = Field(
        100_000, description="Files that one caller may have, or all anonymous callers together."
    )
    file_quota: Count = Field(50 * 1024**3, description="Bytes that those files may have in all.")
    file_retention: Seconds = Field(
        24 * 3600, description="Seconds a file is kept that no task or conversation has taken."
    )
    file_url_ttl: Seconds = Field(3600, description="Seconds for which a file's signed URL is good.")

    @field_validator("files", mode="before")
    @classmethod
    def _path_as_text(cls, given: object) -> object:
        return os.fspath(given) if isinstance(given, os.PathLike) else given


class WebhookSettings(SettingsGroup):
    webhook_origins: Several = Field(
        (), description="Origins that callers may name for a task's webhook, or *. None: webhooks are off."
    )
    webhook_secret: Several = Field(
        (),
        repr=False,
        description="Signs webhooks (whsec_...); give two to rotate. Default: a generated one.",
    )
    webhook_attempts: Count = Field(20, description="Tries at delivering one event.")
    webhook_backoff: Seconds = Field(
        1, description="Seconds before the first retry; it doubles, up to an hour."
    )
    webhook_timeout: Seconds = Field(10, description="Seconds that a receiver has to reply.")
