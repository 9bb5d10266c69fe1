import asyncio
import contextlib
import sys

from fastmcp import FastMCP

server = FastMCP("bench")


@server.tool
async def add(a: int, b: int) -> int:
    return a + b


if __name__ == "__main__":
    with contextlib.suppress(ImportError):  # its own environment, where start-up is timed, has none
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    options = {"access_log": False}
    server.run("http", port=int(sys.argv[1]), show_banner=False, log_level="warning", uvicorn_config=options)
