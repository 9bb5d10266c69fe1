"""Who may use a file: its owner, a task that it was given to, or whoever has a signed URL."""

from __future__ import annotations

import base64
import contextlib
import hmac
import os
from collections.abc import AsyncIterator, Iterator
from urllib.parse import parse_qsl, urlsplit

from agentserve.core.calls import Call
from agentserve.core.definition.catalog import Catalog
from agentserve.core.dispatch.identity import Identity
from agentserve.core.dispatch.operators import operates
from agentserve.core.principals import ANONYMOUS, RESERVED_ISSUER, owner_of
from agentserve.core.problems import Problem
from agentserve.descriptors.addresses import Site
from agentserve.files.record import HOLD, Hold, StoredFile
from agentserve.files.repository import FileRepository
from agentserve.tasks.attempt import attempt_behind
from agentserve.tasks.owners import SkillName, owner_behind
from agentserve.tasks.record import KIND as TASK
from agentserve.tasks.record import Task


class FileAccess:
    """Every coroutine raises StoreError when the store fails."""

    def __init__(self, files: FileRepository, catalog: Catalog) -> None:
        self._files = files
        self._catalog = catalog
        self._one_set = sum(bool(gate.authenticators) for gate in catalog.gates) < 2

    async def owner_for(self, call: Call) -> tuple[str, str, SkillName]:
        """With its tenant and its skill. What an open skill stores for a known caller, that caller can erase."""
        for each in _lineage(call):
            if (owner := owner_behind(each)) != ANONYMOUS:
                return owner, (each.principal and each.principal.tenant) or "", SkillName.of(each)
        async for task in self._tasks_behind(call):
            if task.owner != ANONYMOUS:
                return task.owner, task.tenant, SkillName(task.agent, task.version, task.skill)
        return ANONYMOUS, "", SkillName.of(call)

    async def may_use(self, call: Call, stored: StoredFile) -> bool:
        """For a skill, or for the caller of one. What an anonymous caller stored belongs to whoever has its id."""
        if await self.owns(call, stored):
            return True
        async for task in self._tasks_behind(call):
            if await self.is_shown_in(task, stored):
                return True
        return False

    async def may_see(self, call: Call, stored: StoredFile) -> bool:
        """For a URL in a reply. A skill may only be echoing an id that its caller has learnt."""
        if await self.may_use(call, stored):
            return True
        if call.role == "operator" and call.principal and operates(call.principal, stored.tenant):
            return True
        task = getattr(call.subject, "task", None) if call.op.startswith("task.") else None
        return isinstance(task, Task) and await self.is_shown_in(task, stored)

    async def owns(self, call: Call, stored: StoredFile) -> bool:
        if stored.owner == ANONYMOUS:
            return True
        gate = stored.skill.gate_in(self._catalog)
        for each in _lineage(call):
            known = each.principal or each.stand_in
            alike = gate is None or (each.target and each.target.gate.authenticators == gate.authenticators)
            trusted = alike or self._one_set or (known and known.issuer == RESERVED_ISSUER)
            if trusted and owner_of(known) == stored.owner:
                return True
            # An open skill has not asked who is calling, and another's authenticators may mean someone else.
            if (
                gate
                and not alike
                and each.task_id is None
                and owner_of(await Identity(each, each.meta).at(gate)) == stored.owner
            ):
                return True
        return False

    async def is_shown_in(self, task: Task, stored: StoredFile) -> bool:
        """Whether the task may read it, and so may whoever sees the task."""
        if stored.owner == ANONYMOUS:
            return True
        if task.owner == stored.owner:
            gates = (stored.skill, SkillName(task.agent, task.version, task.skill))
            if (
                len({gate.authenticators for each in gates if (gate := each.gate_in(self._catalog))} - {()})
                < 2
            ):
                return True
        record = await self._files.store.get(HOLD, Hold(stored.id, TASK, task.id).id)
        return record is not None and Hold.decode(record).granted

    async def _tasks_behind(self, call: Call) -> AsyncIterator[Task]:
        """The one that the call is part of, and its ancestors up to one that has an owner."""
        task = attempt.task if (attempt := attempt_behind(call)) else None
        while task is not None:
            yield task
            task = await self._files.tasks.load(task.parent) if task.parent and not task.owner else None


class SignedUrls:
    """Any server of a store takes the URLs of any other."""

    def __init__(self, files: FileRepository, site: Site) -> None:
        self._files = files
        self._site = site
        self._key: bytes | None = None

    async def make(self, file_id: str, base_url: str | None) -> str | None:
        """None on a server without HTTP, whose files are fetched by `file.get`."""
        if not self._site.has_http:
            return None
        expires = str(int(self._files.clock.now() + self._files.limits.file_url_ttl) + 1)
        base = self._site.seen_from(base_url).http or ""
        return (
            f"{base}/-/files/{file_id}?expires={expires}&signature={await self._signature(file_id, expires)}"
        )

    async def check(self, file_id: str, expires: str, signature: str) -> None:
        """Raises `forbidden`."""
        if not hmac.compare_digest(signature.encode(), (await self._signature(file_id, expires)).encode()):
            raise Problem.of("forbidden", "The URL's signature does not fit. Use it exactly as it was given.")
        if int(expires) <= self._files.clock.now():
            raise Problem.of(
                "forbidden", "The URL has expired. Read the task or the file again for a new one."
            )

    async def is_valid(self, file_id: str, url: str) -> bool:
        with contextlib.suppress(Problem, ValueError):
            query = dict(parse_qsl(urlsplit(url).query))
            await self.check(file_id, query.get("expires", ""), query.get("signature", ""))
            return True
        return False

    async def is_ours(self, file_id: str, url: str) -> bool:
        """Whether a server of this store made it, however long ago."""
        query = dict(parse_qsl(url.partition("?")[2]))
        signature = await self._signature(file_id, query.get("expires", ""))
        return hmac.compare_digest(query.get("signature", "").encode(), signature.encode())

    async def _signature(self, file_id: str, expires: str) -> str:
        self._key = self._key or await self._files.store.setdefault("shared:file-urls", os.urandom(32))
        digest = hmac.digest(self._key, f"{file_id} {expires}".encode(), "sha256")
        return base64.b32encode(digest[:20]).decode().lower()


def _lineage(call: Call | None) -> Iterator[Call]:
    while call is not None:
        yield call
        call = call.parent
