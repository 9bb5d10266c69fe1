"""What AG-UI and Vercel share: an address for each chat skill, and a client that sends its whole history."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal
from urllib.parse import unquote

from agentserve.bridges.chat.request import ChatRequest, Encode
from agentserve.bridges.chat.turns import TaskTurn, Turn
from agentserve.core.conversation import TurnOptions
from agentserve.core.messages import Message, Part
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.paths import split_agent, split_skill
from agentserve.transports.http.replies import problem_headers, reply, respond
from agentserve.transports.http.requests import HttpRequest

_LONGEST_ID = 256
_PLAIN = {"content-type": "text/plain; charset=utf-8", "x-content-type-options": "nosniff"}
_PRIVATE_JSON = {"content-type": "application/json", "cache-control": "no-store"}


class ChatEndpoint:
    """`POST SKILL` runs and `POST SKILL/ID/stop` stops. `GET SKILL/ID/stream` and `/messages` are optional.

    With `plain_errors`, a client that does not ask for JSON gets only a problem's detail.
    """

    def __init__(
        self,
        app: HttpApp,
        name: str,
        run: Callable[[ChatRequest], Awaitable[tuple[Turn, Encode]]],
        resume: Callable[[TaskTurn], Encode] | None = None,
        history: Callable[[ChatRequest, str], Awaitable[Any]] | None = None,
        headers: Mapping[str, str] = {},
        plain_errors: bool = False,
    ) -> None:
        self._dispatcher = app.dispatcher
        self._name = name
        self._run = run
        self._resume = resume
        self._history = history
        self._actions = ["stop", *(["stream"] if resume else []), *(["messages"] if history else [])]
        self._headers = headers
        self._plain_errors = plain_errors
        app.route(f"/-/{name}/{{rest:path}}", self._handle, ("GET", "POST"))

    async def _handle(self, http: HttpRequest) -> None:
        request = ChatRequest(http, self._dispatcher, self._name)
        try:
            await self._answer(request)
        except Problem as problem:
            call = http.call(None, None)
            call.reply_meta = request.headers
            event = request.refusal(problem)
            if self._plain_errors and "json" not in http.headers.get("accept", "") and event.problem:
                headers = request.headers | problem_headers(event.problem) | _PLAIN
                return await respond(
                    http, event.problem.status, headers, event.problem.detail.encode(errors="replace")
                )
            await reply(http, call, event)

    async def _answer(self, request: ChatRequest) -> None:
        http = request.http
        address, conversation, action = _split(http, self._actions)
        if http.scope["method"] != (allowed := "POST" if action in (None, "stop") else "GET"):
            raise Problem.of("method-not-allowed", f"Use {allowed} here.", headers={"allow": allowed})
        on_disconnect = dict(http.query).get("on_disconnect", "continue")
        if on_disconnect not in ("continue", "stop"):
            raise Problem.of("malformed", f"on_disconnect is continue or stop, not {quoted(on_disconnect)}.")
        await request.admit(*split_skill(address))
        if action == "messages" and self._history:
            return await respond(
                http, 200, _PRIVATE_JSON, jsontext.dumps(await self._history(request, conversation))
            )
        if action is None:
            turn, encode = await self._run(request)
        elif (found := await request.under_way(conversation)) and action == "stream" and self._resume:
            turn, encode = found, self._resume(found)
        else:
            if found:
                await found.stop()
            return await respond(http, 204, {"cache-control": "no-store"})
        request.headers |= self._headers
        await request.stream(turn, encode, on_disconnect == "stop")


async def begin_turn(
    request: ChatRequest,
    conversation: str,
    message: Message,
    history: Iterable[Message],
    extras: Mapping[str, Any],
    regenerate: bool,
) -> TaskTurn:
    """`history` is read only for a new conversation, or each turn would store it all again.

    Of the `extras`, the skill gets those that it declares.
    """
    stored = await request.conversation(conversation)
    seed = {} if stored and stored["turns"] else {one.id: one for one in history if one.parts}
    seed.pop(message.id, None)
    params = {name: value for name, value in extras.items() if name in request.skill.signature.parameters}
    options = TurnOptions([*seed.values()], regenerate=regenerate)
    return await request.begin(message, conversation, options, params)


def message_of(message_id: str, role: Literal["user", "assistant"], parts: Iterable[Part]) -> Message:
    if not 0 < len(message_id) <= _LONGEST_ID:
        raise Problem.of("invalid-input", f"A message's id has 1 to {_LONGEST_ID} characters.")
    return Message(id=message_id, role=role, parts=[*parts])


def last_of_user(messages: Sequence[Any]) -> int:
    """Its index. It alone can be new."""
    for index in reversed(range(len(messages))):
        if messages[index].role == "user":
            return index
    raise Problem.of("invalid-input", "The request has no message with the role user.")


def _split(http: HttpRequest, actions: Sequence[str]) -> tuple[str, str, str | None]:
    """The skill's address, the conversation's id and the action."""
    path: str = http.scope["path_params"]["rest"]
    rest = split_agent(path)[1]
    if len(rest) < 2 or rest[-1] not in actions:
        return path, "", None
    raw = http.scope.get("raw_path")  # where a slash in the id can be told from the path's own
    conversation = unquote(raw.decode("latin-1").rstrip("/").split("/")[-2]) if raw else rest[-2]
    return path.removesuffix(f"/{conversation}/{rest[-1]}"), conversation, rest[-1]
