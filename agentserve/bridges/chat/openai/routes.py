"""The paths under /-/openai/v1."""

from __future__ import annotations

from agentserve.bridges import framing
from agentserve.bridges.chat.openai import completions, models, responses
from agentserve.bridges.chat.openai.exchange import OpenAiRequest
from agentserve.bridges.chat.openai.retries import Retries
from agentserve.conversations.queue import TurnQueue
from agentserve.core.dispatch.failures import error_event
from agentserve.core.problems import Problem
from agentserve.core.values import jsontext
from agentserve.tasks.engine import TaskEngine
from agentserve.transports.http.app import HttpApp
from agentserve.transports.http.requests import HttpRequest

BASE = "/-/openai/v1"


def mount(app: HttpApp, engine: TaskEngine, turns: TurnQueue) -> None:
    retries = Retries(engine, turns.repository)

    async def serve(http: HttpRequest) -> None:
        request = OpenAiRequest(http, app.dispatcher, retries)
        try:
            await _route(request, http.scope["method"], http.scope["path_params"].get("rest", ""))
        except Problem as problem:
            await request.fail(problem)
        except Exception as error:  # a bare 500 would be retried
            internal = error_event(http.screened or http.call(None, None), error).problem
            assert internal is not None
            await request.fail(internal)

    app.dispatcher.declare(models.listing(app.dispatcher.catalog))
    framing.mount(app, BASE, serve)


async def _route(request: OpenAiRequest, method: str, path: str) -> None:
    match method, path.split("/"):
        case "POST", ["chat", "completions"]:
            await completions.create(request)
        case "POST", ["responses"]:
            await responses.create(request)
        case "GET", ["responses", id]:
            await responses.retrieve(request, id)
        case "POST", ["responses", id, "cancel"]:
            await responses.cancel(request, id)
        case "DELETE", ["responses", id]:
            await responses.delete(request, id)
        case "GET", ["models"]:
            listed = await request.operate(models.LIST_MODELS)
            await request.answer(jsontext.dumps({"object": "list", "data": listed}))
        case "GET", ["models", *name]:
            await request.answer(jsontext.dumps(await models.describe(request, "/".join(name))))
        case _, ["files" | "uploads", *_]:
            raise Problem.of(
                "not-found",
                "This server does not have OpenAI's Files API. Send a file inline as a data: URL, or upload it with "
                "POST /-/files or `agentserve files put`, and give its id as a file_id.",
            )
        case _:
            raise Problem.of(
                "not-found",
                "Of OpenAI's API, this server has GET /models, POST /chat/completions, POST /responses, "
                "GET and DELETE /responses/ID, and POST /responses/ID/cancel.",
            )
