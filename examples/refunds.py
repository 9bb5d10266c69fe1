"""Refunds that wait for a manager, for their audits and for the bank. docs/workflows.md runs it."""

from datetime import timedelta

from pydantic import BaseModel, Field

from agentserve import Agent, Context, Signal, Step, current_context

shop = Agent("shop")


class Payment(BaseModel):
    cents: int = Field(gt=0)


async def pay_back(order: str) -> str:
    """Stands in for a payment provider, which would take the key as its Idempotency-Key."""
    return f"transfer-{order}-{current_context().step_key}"


@shop.skill(task=True, resume=True)
async def audit(order: str, line: int) -> bool:
    """Check one line of an order."""
    return not order.startswith("fraud")


@shop.skill(task=True, resume=True, signals={"paid": Signal(Payment, scope="payments:report")})
async def refund(order: str, ctx: Context, cooling_off: float = 2) -> str:
    """Refund an order, once a manager has agreed."""
    decision = await ctx.approval(f"Refund {order}?", scope="refunds:approve", timeout=timedelta(days=3))
    if not decision.approved:
        return f"Declined: {decision.note or 'no reason given'}"
    audits = [await ctx.submit("audit", {"order": order, "line": line}) for line in range(3)]
    if not all([await each.result(returns=bool) for each in audits]):
        return "Declined: an audit failed"
    await ctx.sleep(cooling_off)
    await ctx.step(Step("pay back", attempts=5, backoff=2), pay_back, order)
    try:
        payment: Payment = await ctx.wait_for("paid", timeout=timedelta(days=7))
    except TimeoutError:
        return "The bank has not confirmed it"
    return f"Refunded {payment.cents} cents"
