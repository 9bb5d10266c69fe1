"""The data that every server is sent."""

from pydantic import BaseModel


class Line(BaseModel):
    sku: str
    title: str
    quantity: int
    price: float
    tags: list[str]


class Order(BaseModel):
    customer: str
    lines: list[Line]


def order(lines: int = 100) -> Order:
    """About 100 bytes a line."""
    return Order(
        customer="Ada Lovelace",
        lines=[
            Line(
                sku=f"SKU-{n:05}",
                title="A punched card, blank",
                quantity=n,
                price=n + 0.25,
                tags=["paper", "new"],
            )
            for n in range(lines)
        ],
    )


ISSUER, AUDIENCE = "https://auth.example.com", "bench"
