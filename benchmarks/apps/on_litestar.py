"""Its fastest way to validate, which is msgspec."""

from litestar import Litestar, post
from msgspec import Struct


class Pair(Struct):
    a: int
    b: int


@post("/bench/add", status_code=200)
async def add(data: Pair) -> int:
    return data.a + data.b


app = Litestar([add])
