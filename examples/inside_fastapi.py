"""An agent mounted in a FastAPI application, sharing a function with one of its routes.

uvicorn examples.inside_fastapi:app
curl 'http://127.0.0.1:8000/agents/shop/price?sku=tea'
"""

from fastapi import FastAPI

from agentserve import Agent, Problem, Server

PRICES = {"tea": 350, "coffee": 420}

shop = Agent("shop")


@shop.skill(read_only=True)
async def price(sku: str) -> int:
    """The price in cents."""
    if sku not in PRICES:
        raise Problem(404, f"Nothing is sold as {sku!r}.")
    return PRICES[sku]


server = Server(shop)
app = FastAPI(lifespan=server.lifespan)
app.mount("/agents", server.asgi)


@app.get("/menu")
async def menu() -> dict[str, int]:
    return {sku: await price(sku) for sku in PRICES}
