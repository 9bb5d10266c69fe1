"""The checkpoints of one run, and the state that passes from one run to the next."""

from __future__ import annotations

import copy
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer, _create_msgpack_ext_hook
from langgraph.types import StateSnapshot

from agentserve.adapters.langgraph.nodes import digest
from agentserve.core.context import current_context

_TABLES = ("writes", "blobs", "transcripts", "transcript_entries")
_Rows = dict[tuple[Any, ...], Any]  # by table, namespace and the rest of the key


def callers_thread(thread: object) -> str:
    principal = current_context().principal
    return f"{digest(principal.identity) if principal else 'anonymous'}:{thread}"


def checkpoint_of(
    values: dict[str, Any], saver: BaseCheckpointSaver[Any], config: RunnableConfig, versions: dict[str, Any]
) -> tuple[Any, ...]:
    """The arguments of a `put` that leaves a thread at rest with these values."""
    versions = {name: saver.get_next_version(versions.get(name), None) for name in values}
    checkpoint = empty_checkpoint() | {"channel_values": values, "channel_versions": versions}
    config = {"configurable": {"checkpoint_ns": "", **config["configurable"]}}
    return config, checkpoint, {"source": "update", "step": -1, "parents": {}}, versions


class _AnyType(set[tuple[str, ...]]):
    def __contains__(self, name: object) -> bool:
        return True


class Scratch(InMemorySaver):
    """Lasts for one run. A rerun gets the graph's state from the nodes' records.

    But LangGraph knows an interrupt, a finished `@task` and a paused subgraph by random ids, so those are
    recorded at each pause.
    """

    def __init__(self) -> None:
        serde = JsonPlusSerializer()
        # Not in strict mode. It allows any type, but would warn of each in a checkpointer that is not the user's.
        if serde._allowed_msgpack_modules is True:
            serde = JsonPlusSerializer(__unpack_ext_hook__=_create_msgpack_ext_hook(_AnyType()))
        super().__init__(serde=serde)
        self._recorded: _Rows = {}

    def get_next_version(self, current: Any, channel: None) -> Any:
        """Without the usual random part, so that a recorded checkpoint finds a rerun's values."""
        return (current or 0) + 1

    def changes(self, thread: str, state: StateSnapshot) -> _Rows:
        """Since the last pause, and without the graph's own values and the subgraphs that have ended."""
        rows: _Rows = {
            ("storage", space, id): row
            for space, saved in self.storage[thread].items()
            for id, row in saved.items()
        }
        for table in _TABLES:
            rows |= {(table, *key[1:]): row for key, row in getattr(self, table).items() if key[0] == thread}
        return {
            key: copy.copy(row)
            for key, row in rows.items()
            if self._recorded.get(key) != row
            and (
                any(task.id in key[1] for task in state.tasks) if key[1] else key[0] in ("storage", "writes")
            )
        }

    def restore(self, thread: str, changes: _Rows) -> None:
        self._recorded |= changes
        self.storage[thread][""].clear()
        for (table, space, *key), row in self._recorded.items():
            if table == "storage":
                self.storage[thread][space][key[0]] = row
            else:
                getattr(self, table)[thread, space, *key] = copy.copy(row)
