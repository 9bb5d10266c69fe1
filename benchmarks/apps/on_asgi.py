"""The floor for HTTP: Pydantic on uvicorn, and nothing else."""

from pydantic import BaseModel
from starlette.types import Receive, Scope, Send


class Pair(BaseModel):
    a: int
    b: int


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    pair = Pair.model_validate_json((await receive())["body"])
    body = b"%d" % (pair.a + pair.b)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
