"""An agent with an approval, signals, a step that can fail and a skill that can be scheduled."""

from agentserve import Agent, Context, Principal, Signal

CALLERS = {
    "ann": Principal("ann", ["shop"]),
    "meg": Principal("meg", ["refunds:approve"]),
    "bank": Principal("bank", ["payments:report"]),
    "olga": Principal("olga", ["agentserve:operate"]),
}


async def staff(credentials):
    return CALLERS.get(credentials.bearer)


def shop(**options):
    agent, charges = Agent("sample", auth=staff, scopes=["shop"], **options), []

    def charge() -> int:
        charges.append(None)
        if len(charges) == 1:
            raise RuntimeError("The provider is down.")
        return len(charges)

    @agent.skill(task=True, resume=True)
    async def refund(ctx: Context, scope: str | None = "refunds:approve") -> list:
        decision = await ctx.approval("Refund?", scope=scope)
        return [decision.approved, decision.note]

    @agent.skill(task=True, resume=True, signals={"paid": Signal(int, scope="payments:report"), "note": str})
    async def collect(ctx: Context) -> list:
        ctx.usage(model="small", input_tokens=7, output_tokens=3, cost=0.25)
        return [await ctx.wait_for(name) for name in ("note", "note", "paid")]

    @agent.skill(task=True, resume=True)
    async def buy(ctx: Context) -> int:
        await ctx.step("hold", lambda: "held")
        return await ctx.step("charge", charge)

    @agent.skill(task=True, schedulable=True)
    async def digest(top: int = 1) -> int:
        return top

    @agent.skill
    async def delegate(ctx: Context) -> list:
        return await ctx.call("refund")

    return agent
