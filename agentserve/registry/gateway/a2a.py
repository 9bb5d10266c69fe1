"""Calls an agent that publishes an A2A card."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from agentserve.client.messages import Update
from agentserve.core.problems import Problem
from agentserve.registry.catalogue.credentials import GatewayCredentials
from agentserve.registry.gateway.upstream import Callee


class A2aMessages:
    """`send` is the bridge's `call_agent`, with its HTTP client given. It follows a task to its end."""

    def __init__(self, send: Callable[..., Awaitable[Any]], credentials: GatewayCredentials) -> None:
        self._send = send
        self._credentials = credentials

    async def invoke(
        self, callee: Callee, params: dict[str, Any], meta: dict[str, str]
    ) -> AsyncGenerator[Update, None]:
        # Most A2A agents read nothing but text.
        text = params.get("text", params.get("message")) if len(params) == 1 else None
        carried = {name: entry for name, entry in meta.items() if name not in ("prefer", "idempotency-key")}
        url = callee.route["url"]
        login = await self._credentials.headers(url, callee.owner)
        try:
            value = await self._send(
                callee.route["card"],
                None if isinstance(text, str) else params,
                text=text if isinstance(text, str) else None,
                skill=callee.operation and callee.operation["name"],
                message_id=meta.get("idempotency-key"),
                headers=carried | login,
            )
        except Problem as problem:
            # For the next call only: this one may have been refused while it followed its task.
            if problem.status == 401:
                self._credentials.renew(url, callee.owner, login)
            raise
        yield Update("result", value)

    def operate(self, callee: Callee, op: str, operands: dict[str, Any]) -> AsyncGenerator[Update, None]:
        raise Problem.of("gone", "The agent now speaks A2A, where the gateway keeps no tasks.")
