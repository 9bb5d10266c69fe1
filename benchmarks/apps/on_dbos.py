"""DBOS behind FastAPI. Without a key it does not call Conductor, and it has no admin server."""

import contextlib
import os
from collections.abc import AsyncIterator

from dbos import DBOS
from fastapi import FastAPI

QUEUE = "bench"

DBOS(
    config={
        "name": "bench",
        "system_database_url": os.environ["BENCH_DATABASE"],
        "enable_otlp": False,
        "log_level": "WARNING",
    }
)


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    DBOS.launch()
    await DBOS.register_queue_async(QUEUE)
    yield
    DBOS.destroy()


app = FastAPI(lifespan=lifespan)
