"""What a call asks of its conversation: which one, with what message, and after which others."""

from __future__ import annotations

import hashlib
import re
import secrets
from dataclasses import dataclass, field

from agentserve.conversations.record import StoredConversation, key_of, message_entry
from agentserve.conversations.replies import reply_id
from agentserve.conversations.repository import ConversationRepository, content_digest, encode_message
from agentserve.core import meta
from agentserve.core.calls import Call
from agentserve.core.conversation import TurnOptions
from agentserve.core.definition.catalog import CompiledSkill
from agentserve.core.messages import Message
from agentserve.core.principals import ANONYMOUS
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.core.values.decoder import reader_for
from agentserve.core.values.encoder import ValueEncoder
from agentserve.core.values.parameters import as_object
from agentserve.tasks.owners import owner_behind

ENTRY = "turn:plan"  # of a task
HEARD = "heard"  # a task's entry: the message of a `screened` turn, once it has reached the skill

_ID = re.compile(r"[!-~]([ -~]{0,254}[!-~])?")
SHORTEST_ANONYMOUS_ID = 16


@dataclass
class Plan:
    """A task keeps it beside its parameters. From `history` to `instructions` they are `TurnOptions`."""

    id: str
    owner: str
    agent: str
    parameter: str | None  # in a chat, the one that has the message
    history: list[Message] = field(default_factory=list)
    stored: bool = True
    regenerate: bool = False
    after: str | None = None
    instructions: list[Message] = field(default_factory=list)
    asked: float | None = None  # when its first task was submitted
    retry: bool = False
    screened: bool = False  # a middleware may change or refuse its message

    @property
    def key(self) -> str:
        return key_of(self.owner, self.agent, self.id)

    @classmethod
    def of(cls, call: Call, skill: CompiledSkill, owner: str = ANONYMOUS) -> Plan:
        """Raises `malformed` for an id that cannot be used."""
        options, owner = call.turn_options or TurnOptions(), owner or _owner_for(call)
        named = meta.conversation_id(call.meta, call.parent is None) if options.stored else None
        if named is not None:
            check_id(named, owner)
        return cls(
            named or secrets.token_urlsafe(18).replace("-", "_"),  # or it might look like a flag
            owner,
            skill.agent.key,
            skill.signature.message_name,
            [*options.history],
            options.stored,
            options.regenerate,
            options.after,
            [*options.instructions],
        )

    def encode(self) -> bytes:
        return _encode(self)

    @classmethod
    def decode(cls, text: bytes) -> Plan:
        plan: Plan = reader_for(cls).read(text, "A task's turn")
        return plan

    def seed_for(self, stored: StoredConversation) -> list[Message]:
        """A client's copy begins a conversation, and never adds to one. Its instructions are not kept."""
        return [] if stored.turns else [message for message in self.history if message.role != "system"]

    async def base_in(
        self, repository: ConversationRepository, stored: StoredConversation, message: Message | None
    ) -> int:
        """How many of the stored messages the turn follows. Raises `not-found` and `conflict`."""
        base = await self._wanted_base(repository, stored, message)
        if self.retry and base < stored.messages and stored.updated > (self.asked or 0):
            raise moved_on()
        return base

    async def _wanted_base(
        self, repository: ConversationRepository, stored: StoredConversation, message: Message | None
    ) -> int:
        if message is not None and (found := await repository.find(stored, message.id)) is not None:
            if found.message.role != "user":
                raise Problem.of("conflict", f"The id {quoted(message.id)} is that of the agent's message.")
            if not self.regenerate and content_digest(found.message) == content_digest(message):
                raise repeated(found.task)
            return found.number - 1
        if self.after is None:
            return stored.messages
        if (found := await repository.find(stored, self.after)) is None:
            raise Problem.of("not-found", f"The conversation has no message {quoted(self.after)}.")
        return found.number


_encode = ValueEncoder(Plan).write


def _owner_for(call: Call) -> str:
    """An open skill that is called for a known caller keeps the conversation for that caller, who can so erase it."""
    while (owner := owner_behind(call)) == ANONYMOUS and call.parent is not None:
        call = call.parent
    return owner


def check_id(conversation_id: str, owner: str) -> None:
    if not _ID.fullmatch(conversation_id):
        raise Problem.of("malformed", "A conversation's id is 1 to 256 printable ASCII characters.")
    if owner == ANONYMOUS and len(conversation_id) < SHORTEST_ANONYMOUS_ID:
        raise Problem.of(
            "malformed",
            f"Whoever has an anonymous caller's conversation id can read it, so it takes at least "
            f"{SHORTEST_ANONYMOUS_ID} characters. Use a random one, or send none and be given one.",
        )


def fitted_id(foreign: str, owner: str) -> str:
    """For another protocol's id, which may be any text. One that is short enough to guess is left to be refused."""
    if _ID.fullmatch(foreign) or (owner == ANONYMOUS and len(foreign) < SHORTEST_ANONYMOUS_ID):
        return foreign
    return hashlib.sha256(foreign.encode(errors="surrogatepass")).hexdigest()


def settle_message(call: Call, skill: CompiledSkill, max_depth: int) -> Message | None:
    """Checks the parameters. A chat's message goes back into them with its ids, so that each reading agrees."""
    signature = skill.signature
    if signature.input is not None and signature.message_name is None:
        return None
    arguments = signature.parameters.read(call.payload, max_depth)
    if (name := signature.message_name) is None:
        return None
    message: Message = arguments[name]
    call.payload = jsontext.dumps(as_object(call.payload) | {name: jsontext.loads(encode_message(message))})
    return message


def marks_of(message: Message | None) -> list[str] | None:
    """For its ticket."""
    return [message_entry(message.id), content_digest(message)] if message else None


def moved_on() -> Problem:
    return Problem.of(
        "conflict",
        "The conversation has gone on since this task was submitted, and a retry would drop those turns.",
    )


def repeated(task: str | None) -> Problem:
    return Problem.of(
        "conflict",
        "The conversation has that message already. A new message needs a new id.",
        repeated=True,
        task=task,
        reply=task and reply_id(task),
    )
