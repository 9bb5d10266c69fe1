"""An agent's set-up and teardown."""

from __future__ import annotations

import functools
import inspect
from contextlib import AsyncExitStack
from typing import Any

from agentserve.core.definition.agents import Agent
from agentserve.core.definition.dependencies import Resource
from agentserve.core.problems import SetupError
from agentserve.core.threads import ThreadPool


async def open_lifespan(agent: Agent, stack: AsyncExitStack, pool: ThreadPool) -> Any:
    """The agent's state. Its teardown goes on `stack`."""
    lifespan = agent.lifespan
    if lifespan is None:
        return None
    try:
        inspect.signature(lifespan).bind()
    except TypeError:
        lifespan = functools.partial(lifespan, agent)
    except ValueError:  # a built-in, such as dict
        pass
    own = AsyncExitStack()
    stack.push_async_callback(
        own.aclose
    )  # so it is never thrown another's error, which would skip its teardown
    try:
        return await Resource(lifespan).open(dict, own, pool, enter=True)
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        raise SetupError(f"The lifespan of agent {agent.name!r} failed: {error!r}") from error
