"""The user's consent to calls of agent+local:// agents (draft-narvaneni-agent-uri-03, section 10.4)."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from agentserve.client.errors import ConsentRefused
from agentserve.core.problems import Problem, SetupError
from agentserve.core.values import saved
from agentserve.storage.files import locked, write_private
from agentserve.storage.formats import check_format

FORMAT = 1
EVERY_SKILL = "*"


class Grant(NamedTuple):
    """The user's permission for an origin to call a local agent's skill, or with `*` every skill."""

    origin: str
    """Who calls: a web origin, or a program."""
    agent: str
    """The local agent's name."""
    skill: str
    """A skill's id, or `*`."""

    @property
    def question(self) -> str:
        """The sentence that asks the user for it."""
        what = "every skill" if self.skill == EVERY_SKILL else f"the skill {self.skill!r}"
        return f"Allow {self.origin!r} to call {what} of the local agent {self.agent!r}?"


Ask = Callable[[Grant], bool | Awaitable[bool]]


class Grants:
    """Kept in a file that is read at each use, so a revocation reaches programs that are running."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        self.path = Path(path) if path else Path(home, "agentserve", "consent.json")

    def all(self) -> list[Grant]:
        """Raises SetupError for a damaged or newer file, which is left as it is."""
        what = f"The consent file {self.path}"
        try:
            content = self.path.read_bytes()
            document = saved.read_json(content, what) if content.strip(saved.BLANK) else {"grants": []}
            check_format(document, what, FORMAT)
            grants = [Grant(*(entry[name] for name in Grant._fields)) for entry in document["grants"]]
            if all(isinstance(part, str) for grant in grants for part in grant):
                return grants
        except FileNotFoundError:
            return []
        except OSError as error:
            raise SetupError(f"{what} cannot be read ({error.strerror}).") from None
        except Problem as problem:
            raise SetupError(f"{problem.detail} Mend it or remove it.") from None
        except (KeyError, TypeError):
            pass
        raise SetupError(
            f"{what} must list `grants`, each with an origin, agent and skill. Mend it or remove it."
        )

    def cover(self, wanted: Grant) -> bool:
        return not {wanted, wanted._replace(skill=EVERY_SKILL)}.isdisjoint(self.all())

    def add(self, grant: Grant) -> None:
        with self._changing() as grants:
            if grant not in grants:
                grants.append(grant)

    def revoke(
        self, origin: str | None = None, agent: str | None = None, skill: str | None = None
    ) -> list[Grant]:
        """Remove and return the grants that match all that is given."""
        with self._changing() as grants:
            revoked = [
                grant
                for grant in grants
                if origin in (None, grant.origin)
                and agent in (None, grant.agent)
                and skill in (None, grant.skill)
            ]
            grants[:] = [grant for grant in grants if grant not in revoked]
        return revoked

    @contextlib.contextmanager
    def _changing(self) -> Iterator[list[Grant]]:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(self.path.parent):
                grants = self.all()
                yield grants
                document = {"format": FORMAT, "grants": [grant._asdict() for grant in grants]}
                write_private(self.path, json.dumps(document, indent=2).encode() + b"\n")
        except OSError as error:
            raise SetupError(f"The consent file {self.path} cannot be written ({error.strerror}).") from None


class Consent:
    """Decides which `agent+local://` agents one `origin` may call. By default that is this program.

    `ask` gets a Grant, whose `question` it shows, and returns True to allow and remember it. A function
    that is not async runs on a thread. Without `ask`, only stored grants allow a call.
    """

    def __init__(self, origin: str | None = None, ask: Ask | None = None) -> None:
        self.origin = origin or _this_program()
        self._grants = Grants()
        self._ask = ask
        self._one_question = asyncio.Lock()

    async def require(self, agent: str, skill: str | None) -> None:
        """Raises ConsentRefused. A call that names no skill could reach any."""
        wanted = Grant(self.origin, agent, skill or EVERY_SKILL)
        if self._grants.cover(wanted):
            return
        subject = f"{self.origin!r} may not call {wanted.skill!r} of the local agent {agent!r}"
        if self._ask is None:
            raise ConsentRefused(
                f"{subject} without the user's consent, and there is no one to ask. "
                "Give it with `agentserve consent grant ORIGIN AGENT SKILL`.",
                **wanted._asdict(),
            )
        async with self._one_question:
            if self._grants.cover(wanted):
                return
            answer = await asyncio.to_thread(self._ask, wanted)
            if (await answer if inspect.isawaitable(answer) else answer) is not True:
                raise ConsentRefused(f"{subject}: the user said no.", **wanted._asdict())
            self._grants.add(wanted)


def _this_program() -> str:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(script or sys.executable).absolute().as_uri()
