"""Calls any A2A agent by its card, for the gateway, through its guarded HTTP client. It needs no SDK."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx2

from agentserve.client.foreign.a2a_errors import problem_of
from agentserve.client.foreign.a2a_parts import data_part, unspelled, whole, without_emitted
from agentserve.core.backoff import Backoff
from agentserve.core.limits import Limits
from agentserve.core.problems import Problem, quoted
from agentserve.core.values import jsontext
from agentserve.descriptors.reading.a2a_interfaces import NONE_CALLABLE, callable_interfaces

_LEGACY_METHODS = {"SendMessage": "message/send", "GetTask": "tasks/get"}
_POLLING = Backoff(0.1, 2.0)
_DEFAULT = Limits()


async def call_agent(
    http: httpx2.AsyncClient,
    card: Mapping[str, Any],
    params: Mapping[str, Any] | None = None,
    *,
    text: str | None = None,
    skill: str | None = None,
    message_id: str | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = _DEFAULT.timeout,
    max_message: int = _DEFAULT.max_message,
) -> Any:
    """Send one message, wait for its outcome, and return the value of the reply's parts.

    Text parts are joined, one other part is its value, and several are a list. A file is an object with
    `data` or `url`. Any failure is a Problem; a question is `input-required`, with the `task` that asks.
    """
    try:
        async with asyncio.timeout(timeout):
            link = _Link(http, card, headers or {}, max_message)
            parts = [{"text": text}] if text is not None else []
            parts += [data_part(dict(params or {}))] if params is not None or not parts else []
            message = {"messageId": message_id or str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts}
            return await link.exchange(message | ({"metadata": {"skill": skill}} if skill else {}))
    except (TimeoutError, httpx2.TimeoutException):
        raise Problem.of("timeout", "The A2A agent did not finish in time.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise Problem.of(
            "bad-gateway", f"The A2A agent could not be reached ({type(error).__name__})."
        ) from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise Problem.of("bad-gateway", "The agent's card or its reply is not valid A2A.") from None


class _Link:
    def __init__(
        self, http: httpx2.AsyncClient, card: Mapping[str, Any], headers: Mapping[str, str], limit: int
    ) -> None:
        self._http = http
        self._limit = limit
        if (chosen := next(iter(callable_interfaces(card)), None)) is None:
            raise Problem.of("bad-gateway", f"The agent cannot be called. {NONE_CALLABLE}")
        self._url, self._tenant = chosen["url"], chosen["tenant"]
        self._binding, version = chosen["protocolBinding"], chosen["protocolVersion"]
        self._legacy = version == "0.3"
        ours = {"a2a-version": version, "content-type": "application/json", "accept-encoding": "identity"}
        self._headers = {name.lower(): value for name, value in headers.items()} | ours

    async def exchange(self, message: dict[str, Any]) -> Any:
        if self._legacy:
            parts = [{"kind": next(iter(part)), **part} for part in message["parts"]]
            message |= {"kind": "message", "role": "user", "parts": parts}
        reply = await self._request("SendMessage", {"message": message})
        reply = reply.get("task") or reply.get("message") or reply
        if "parts" in reply:
            return _value(without_emitted(reply["parts"]))
        pauses = _POLLING.delays()
        while (state := _state(reply)) in ("submitted", "working"):
            await asyncio.sleep(next(pauses))
            reply = await self._request("GetTask", {"id": reply["id"]})
        said = reply["status"].get("message") or {}
        words = "".join(part.get("text", "") for part in said.get("parts", ()))
        facts = whole(said.get("metadata") or {})
        artifacts = reply.get("artifacts") or []
        results = without_emitted(artifacts)
        emits = len(results) < len(artifacts)  # so a full log has cost only chunks
        if (reply.get("metadata") or {}).get("truncated") and not emits:
            raise Problem.of("bad-gateway", f"The A2A agent's output is not whole. {words}")
        if state == "completed":
            parts = [part for artifact in results for part in artifact["parts"]]
            return _value(without_emitted(parts) if parts or emits else said.get("parts", []))
        if state == "input-required":
            question = facts.get("question", {"text": words})
            raise Problem.of("input-required", words, task=reply["id"], question=question)
        if isinstance(facts.get("problem"), dict):
            raise Problem.from_dict(facts["problem"])
        code = {"auth-required": "unauthenticated", "rejected": "forbidden"}.get(state, "bad-gateway")
        raise Problem.of(code, words or f"The A2A task ended as {quoted(state)}.")

    async def _request(self, method: str, params: dict[str, Any]) -> Any:
        verb, url, body = "POST", self._url, params
        if self._binding == "JSONRPC":
            params |= {"tenant": self._tenant} if self._tenant else {}
            name = _LEGACY_METHODS[method] if self._legacy else method
            body = {"jsonrpc": "2.0", "id": 1, "method": name, "params": params}
        else:
            url = url.rstrip("/") + (f"/{quote(self._tenant)}" if self._tenant else "")
            polls = method == "GetTask"
            verb, url = (
                ("GET", f"{url}/tasks/{quote(params['id'], safe='')}")
                if polls
                else (verb, f"{url}/message:send")
            )
        content, sent = bytearray(), jsontext.dumps(body) if verb == "POST" else None
        # A redirect would take the message, and perhaps an API key, to a place that the card does not name.
        async with self._http.stream(
            verb, url, content=sent, headers=self._headers, follow_redirects=False
        ) as reply:
            if reply.headers.get("content-encoding", "identity") != "identity":
                raise Problem.of("bad-gateway", "The A2A agent compressed its reply, though asked not to.")
            async for part in reply.aiter_bytes():
                content += part
                if len(content) > self._limit:
                    raise Problem.of("bad-gateway", f"The A2A agent's reply is over {self._limit} bytes.")
        document: Any = {}
        with contextlib.suppress(Problem):
            document = jsontext.loads(bytes(content))
        if not reply.is_success or document.get("error"):
            raise problem_of(document.get("error"), reply.status_code)
        return document["result"] if self._binding == "JSONRPC" else document


def _state(task: Mapping[str, Any]) -> str:
    return str(task["status"]["state"]).removeprefix("TASK_STATE_").lower().replace("_", "-")


def _value(parts: list[Any]) -> Any:
    if parts and all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    values = [_content(part) for part in parts]
    return values if len(values) > 1 else next(iter(values), None)


def _content(part: Mapping[str, Any]) -> Any:
    if "text" in part:
        return part["text"]
    if "data" in part:
        notes = part.get("metadata") or {}
        data = part["data"].get("value") if notes.get("data_part_compat") else part["data"]
        return unspelled(whole(data), notes.get("integers", []))
    file = part.get("file", part)
    names = {
        "data": "raw bytes",
        "url": "url uri",
        "media_type": "mediaType mimeType",
        "name": "filename name",
    }
    return {ours: file[name] for ours, theirs in names.items() for name in theirs.split() if name in file}
