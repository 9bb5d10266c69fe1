import sys

from fastmcp import FastMCP

server = FastMCP("bench")


@server.tool
async def add(a: int, b: int) -> int:
    return a + b


if __name__ == "__main__":
    options = {"access_log": False}
    server.run("http", port=int(sys.argv[1]), show_banner=False, log_level="warning", uvicorn_config=options)
