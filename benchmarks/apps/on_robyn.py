"""One process with one worker, and no access log."""

import sys

from pydantic import BaseModel
from robyn import Robyn

app = Robyn(__file__)


class Pair(BaseModel):
    a: int
    b: int


@app.post("/bench/add")
async def add(pair: Pair) -> str:
    return str(pair.a + pair.b)


if __name__ == "__main__":
    app.start(port=int(sys.argv[1]))
