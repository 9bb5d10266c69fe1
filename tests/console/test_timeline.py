"""The page of one task."""

import asyncio
import re
from urllib.parse import quote

import httpx
import pytest
from playwright.async_api import expect
from pydantic import BaseModel

from agentserve import Agent, Context, Principal, Problem, Signal, Step
from tests.support.console import HOSTILE, PHONE, assert_contained, button, go, second_click, sign_in
from tests.support.processes import ServerProcess
from tests.support.waiting import until

pytestmark = pytest.mark.slow

DAY = 24 * 3600
CALLERS = {
    "ann": Principal("ann"),
    "bob": Principal("bob"),
    "olga": Principal("olga", ["agentserve:operate"]),
    "omar": Principal("omar", ["agentserve:operate", "refunds:approve"]),
}


class Payment(BaseModel):
    cents: int


def nothing() -> None: ...


def shop():
    return Agent("shop", auth=lambda meta: CALLERS.get(meta.get("authorization", "").removeprefix("Bearer ")))


async def post(server, path, body=None, by="ann"):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        reply = await http.post(
            server.addresses.http + path, json=body or {}, headers={"authorization": f"Bearer {by}"}
        )
    return reply.raise_for_status().json()


async def show(page, task):
    await go(page, f"tasks/{task}")
    await expect(page.locator(".tl-id")).to_have_text(task)


async def begin(visit, agent, skill, params=None, viewer="ann", **options):
    page = await visit(agent, no_tls=True, no_grpc=True, **options)
    await sign_in(page, viewer)
    task = (await post(page.server, f"/shop/-/tasks/{skill}", params))["id"]
    await show(page, task)
    return page, task


def row(page, name):
    return page.get_by_role("treeitem", name=name)


def status(page):
    return page.get_by_role("status", name="Status")


def details(page):
    return page.get_by_role("region", name="The selected step")


async def test_steps_tries_waits_children_and_usage_are_drawn_and_the_selection_is_in_the_address(visit):
    agent, errors = shop(), [ConnectionError("The bank is down.")]

    def charge() -> str:
        if errors:
            raise errors.pop()
        return "receipt 7"

    @agent.skill(task=True)
    async def audit() -> bool:
        return True

    @agent.skill(task=True, resume=True)
    async def order(item: str, ctx: Context) -> None:
        async def pay() -> None:
            await ctx.step(Step("charge", attempts=2, backoff=0.01), charge)

        await ctx.step("pay", pay)
        await ctx.call("audit")
        await ctx.usage(model="small-1", input_tokens=812, output_tokens=40, cost=0.0031)
        await ctx.progress(2, 3, "paid")
        await ctx.sleep(3 * DAY)

    page, task = await begin(visit, agent, "order", {"item": "lamp"})
    await expect(page.get_by_text("Sleeps until")).to_be_visible()
    await expect(row(page, "sleep, waiting").locator(".tl-bar.wait")).to_be_visible()
    await expect(page.get_by_text("2 of 3: paid")).to_be_visible()
    await expect(page.get_by_role("row", name="small-1")).to_contain_text("0.0031")
    await expect(row(page, "charge, step, succeeded, 2 tries")).to_have_attribute("aria-level", "2")
    bars = row(page, "charge").locator(".tl-bar")
    await expect(bars).to_have_class([re.compile(name) for name in ("failed", "back-off", "succeeded")])

    await page.get_by_role("tree").focus()
    for key in ("ArrowDown", "ArrowLeft"):
        await page.keyboard.press(key)
    await expect(row(page, "charge")).to_have_count(0)
    await expect(page).to_have_url(re.compile(r"\?step=\w+$"))
    outer = page.url
    for key in ("ArrowRight", "ArrowRight"):
        await page.keyboard.press(key)
    await expect(details(page)).to_contain_text("Only an operator sees")
    await expect(page.locator("main")).not_to_contain_text(re.compile("bank is down|receipt|lamp"))
    await expect(page).not_to_have_url(outer)
    await page.reload()
    await expect(row(page, "charge")).to_have_attribute("aria-selected", "true")

    await sign_in(page, "olga")
    await expect(details(page).get_by_label("Error")).to_have_text("ConnectionError: The bank is down.")
    await expect(page.get_by_label("The step's result")).to_have_text('"receipt 7"')
    await expect(page.get_by_label("Input")).to_contain_text("lamp")
    child = page.get_by_role("table", name="Children").get_by_role("row", name="shop / audit")
    await expect(child).to_contain_text("succeeded")
    await child.get_by_role("link").click()
    await expect(page.get_by_label("Result")).to_have_text("true")
    await expect(page.get_by_text("It took no steps")).to_be_visible()
    await page.get_by_role("link", name=task[-8:]).click()
    await expect(row(page, "audit")).to_be_visible()

    await sign_in(page, "bob")
    await expect(page.get_by_text("There is no such task")).to_be_visible()
    await go(page, f"tasks/{quote(HOSTILE, safe='')}")
    await expect(page.get_by_text("There is no such task")).to_be_visible()


async def test_a_wait_of_days_leaves_room_for_steps_of_milliseconds(visit):
    page = await visit(Agent("idle", skills=[nothing]))
    placed = """async (shorten) => {
        const { scale } = await import("/-/console/timeline/scale.js");
        const days = 3 * 86400e3;
        const bars = [[0, 5], [5, 10], [10, days, true], [days, days + 5], [days + 5, days + 10]];
        const steps = bars.map(([from, to, waits]) => ({ inner: [], bars: [{ from, to, waits }] }));
        const { at, labels } = scale(steps, 0, days + 10, shorten);
        return [bars.map(([from, to]) => at(to) - at(from)), labels(0.3).map((label) => label.text)];
    }"""
    assert await page.evaluate(placed, True) == [pytest.approx([0.2] * 5), ["0", "3 d"]]
    widths, labels = await page.evaluate(placed, False)
    assert (widths, labels) == (pytest.approx([0, 0, 1, 0, 0], abs=1e-6), ["0", "1 d", "2 d", "3 d"])


async def test_it_answers_and_signals_and_keeps_what_is_typed_through_updates_and_a_restart(visit):
    agent = shop()
    signals = {"paid": Payment, "tick": int, "bank": Signal(int, scope="payments:report")}

    @agent.skill(task=True, resume=True, signals=signals, chunks=str)
    async def order(ctx: Context) -> list:
        await ctx.emit("Reserved. ")
        name, _ = await asyncio.gather(ctx.ask("Whose name?", str), ctx.wait_for("tick"))
        payments = [(await ctx.wait_for("paid")).cents for _ in range(2)]
        await ctx.emit("Paid. ")
        return [name, payments, (await ctx.approval("Ship it?")).approved]

    page, task = await begin(visit, agent, "order")
    answer = page.get_by_role("textbox", name="Whose name?")
    await answer.fill("Ad")
    await post(page.server, f"/tasks/{task}/signal", {"name": "tick", "data": 1})
    await expect(row(page, "tick, signal, succeeded")).to_be_visible()
    await page.restart()
    await page.keyboard.type("a")
    await expect(answer).to_have_value("Ada")

    async def has_noticed():
        return await page.evaluate(
            """async () => (await import("/-/console/server.js")).operate("agents").catch(() => false)"""
        )

    await until(has_noticed)
    await button(page, "Answer").click()
    await expect(page.get_by_text("Waits for the signal paid")).to_be_visible()
    await page.get_by_text("Send the signal bank").click()
    await expect(page.get_by_text("Only a caller with the scope payments:report")).to_be_visible()

    paid = page.locator("details", has_text="Send the signal paid")
    await paid.get_by_label("cents").fill("1.5")
    await button(paid, "Send").click()
    await expect(paid.locator("[aria-invalid]").first).to_be_visible()
    await paid.get_by_label("cents").fill("500")
    await paid.locator("form").evaluate("(form) => { form.requestSubmit(); form.requestSubmit() }")
    await button(paid, "Send another").click()
    await paid.get_by_label("cents").fill("7")
    await button(paid, "Send").click()
    await button(page, "Approve").click()
    await expect(row(page, "Ship it?, approval, answered")).to_be_visible()
    await expect(page.get_by_label("Result")).to_have_text(re.compile(r'"Ada",\s*\[\s*500,\s*7\s*\],\s*true'))
    await expect(page.get_by_label("Chunks")).to_have_text("Reserved. Paid.")
    await expect(page.locator(".tl-acts button")).to_have_text(["Delete"])
    await expect(paid).to_be_hidden()


async def test_retry_cancel_and_erase_are_offered_to_those_who_may_and_a_refusal_is_shown(visit):
    agent, done = shop(), []

    def work(name: str) -> None:
        done.append(name)
        if name == "charge" and done.count(name) < 3:
            raise Problem(402, "The card was declined.")

    @agent.skill(task=True, resume=True)
    async def order(ctx: Context) -> bool:
        await ctx.step("hold", work, "hold")
        try:
            await ctx.step("charge", work, "charge")
        except Problem:
            if done.count("charge") == 2:
                await ctx.step("release", work, "release")
            raise
        await ctx.ask("Sure?", bool)
        return bool(await ctx.approval("Refund?", scope="refunds:approve"))

    page, first = await begin(visit, agent, "order")
    await expect(page.get_by_role("alert")).to_contain_text("The card was declined.")
    await row(page, "hold").click()
    await expect(details(page).get_by_role("button")).to_have_text(["Close"])
    await button(page, "Retry").dblclick()
    await expect(row(page, "release")).to_be_visible()
    await button(page, "Retry").click()
    await expect(page.get_by_text("403 forbidden: Only an operator may retry")).to_be_visible()

    await sign_in(page, "olga")
    await row(page, "hold").click()
    await expect(details(page)).to_contain_text("Kept from the task that this one retries")
    await button(page, "Retry from this step").click()
    await button(page, "Retry from there").click()
    await expect(page.get_by_text("Only the task's owner may answer.")).to_be_visible()
    assert done == ["hold", "charge", "charge", "release", "hold", "charge"]
    third = await page.locator(".tl-id").inner_text()
    await post(page.server, f"/tasks/{third}/answer", {"question": "q1", "data": True})
    await expect(page.get_by_text("decides this, in their inbox")).to_be_visible()
    await sign_in(page, "omar")
    await expect(button(page, "Approve")).to_be_visible()

    await sign_in(page, "ann")
    await button(page, "Cancel").click()
    await page.keyboard.press("Enter")
    await expect(button(page, "Cancel")).to_be_focused()
    await expect(status(page)).to_have_text("input-required")
    await button(page, "Cancel").click()
    await button(page, "Cancel the task").click()
    await expect(row(page, "Refund?, approval, cancelled")).to_be_visible()
    await expect(page.locator(".tl-acts button")).to_have_text(["Delete"])

    await page.locator(".tl-facts div", has_text="Retry of").get_by_role("link").click()
    await expect(page.locator(".tl-id")).to_have_text(first)
    await expect(page.get_by_text("Retried as")).to_be_visible()
    await expect(page.locator(".tl-acts button")).to_have_text(["Delete"])
    await button(page, "Delete").click()
    await second_click(button(page, "Delete the task"))
    assert await page.get_by_role("dialog").is_visible()
    await button(page, "Delete the task").click()
    await expect(page.get_by_text("The task was deleted")).to_be_visible()
    await page.reload()
    await expect(page.get_by_text("There is no such task")).to_be_visible()


async def test_an_operator_sees_each_decision_and_the_last_signal_leaves_the_focus_in_the_page(visit):
    agent = shop()

    @agent.skill(task=True, signals={"paid": int})
    async def order(ctx: Context) -> int:
        for text in ("One?", "Two?", "Three?"):
            await ctx.approval(text)
        return await ctx.wait_for("paid")

    page, task = await begin(visit, agent, "order")
    for number, (text, data) in enumerate(
        {"One?": True, "Two?": False, "Three?": {"approved": False}}.items()
    ):
        await expect(row(page, f"{text}, approval, waiting")).to_be_visible()
        await post(page.server, f"/tasks/{task}/answer", {"question": f"q{number + 1}", "data": data})
    await sign_in(page, "olga")
    for name in ("One?, approval, approved", "Two?, approval, denied", "Three?, approval, denied"):
        await expect(row(page, name)).to_be_visible()
    await page.get_by_label("paid integer").fill("5")
    await page.keyboard.press("Control+Enter")
    await expect(status(page)).to_have_text("succeeded")
    await expect(page.locator(".tl-page")).to_be_focused()


async def test_hostile_text_stays_text_and_fits_a_phone(visit):
    agent = shop()

    def fail() -> None:
        raise ValueError(HOSTILE)

    @agent.skill(task=True, resume=True, chunks=str, signals={"__proto__": str})
    async def order(text: str, ctx: Context) -> None:
        await ctx.step("__proto__", lambda: {"__proto__": text})
        for model in (text[:100], "__proto__"):
            await ctx.usage(model=model, input_tokens=1)
        await ctx.progress(1, 2, text)
        await ctx.emit(text)
        await asyncio.gather(ctx.step(Step(text, attempts=2, backoff=0), fail), return_exceptions=True)
        await ctx.ask(text, str)
        raise Problem(409, text)

    page, task = await begin(visit, agent, "order", {"text": HOSTILE}, viewer="olga")
    await page.set_viewport_size(PHONE)
    await expect(page.locator(".question")).to_contain_text(HOSTILE)
    await expect(page.get_by_role("row", name="Model __proto__ In")).to_be_visible()
    await expect(page.get_by_text("Send the signal __proto__")).to_be_visible()
    await row(page, "__proto__, step").click()
    await expect(page.get_by_label("The step's result")).to_contain_text('"__proto__"')
    await row(page, "2 tries").click()
    await expect(details(page).get_by_label("Error")).to_have_text([f"ValueError: {HOSTILE}"] * 2)
    await assert_contained(page)
    await post(page.server, f"/tasks/{task}/answer", {"question": "q1", "data": HOSTILE})
    await expect(page.get_by_role("alert")).to_contain_text(HOSTILE)
    await assert_contained(page)


async def test_a_long_record_keeps_its_place_and_few_elements_while_it_grows(visit):
    agent = shop()

    @agent.skill(task=True)
    async def audit(line: int) -> None:
        if line == 3:
            raise Problem(409, "Unlucky.")

    @agent.skill(task=True, resume=True, signals={"more": int})
    async def order(ctx: Context) -> None:
        for first in (0, 500):
            await asyncio.gather(
                *(ctx.step(f"line {n}", asyncio.sleep, 0) for n in range(first, first + 500))
            )
            await ctx.wait_for("more")
        for line in range(30):
            await ctx.submit("audit", {"line": line})

    page, task = await begin(visit, agent, "order")
    tree = page.get_by_role("tree")
    await expect(page.get_by_text("501 steps")).to_be_visible()
    await tree.focus()
    for key in ("End", "PageUp", "PageUp"):
        await page.keyboard.press(key)
    chosen = page.get_by_role("treeitem", selected=True)
    await expect(chosen).to_be_in_viewport()
    before = await chosen.get_attribute("aria-label"), await tree.evaluate("(tree) => tree.scrollTop")
    await post(page.server, f"/tasks/{task}/signal", {"name": "more", "data": 1})
    await expect(page.get_by_text("1,002 steps")).to_be_visible()
    assert before == (
        await chosen.get_attribute("aria-label"),
        await tree.evaluate("(tree) => tree.scrollTop"),
    )
    await expect(tree).to_be_focused()
    await page.keyboard.press("End")
    await expect(chosen).to_have_accessible_name("more, signal, waiting")
    assert await page.get_by_role("treeitem").count() < 50
    await page.keyboard.press("Tab")
    await expect(button(page, "Close the details")).to_be_focused()
    await page.get_by_label("Find steps").fill("line 999")
    await expect(page.get_by_role("treeitem")).to_have_count(1)

    await post(page.server, f"/tasks/{task}/signal", {"name": "more", "data": 1})
    await expect(page.get_by_text("1 of 1,032 steps")).to_be_visible()
    children = page.get_by_role("table", name="Children").locator("tbody tr")
    await expect(status(page)).to_have_text("succeeded")
    await page.get_by_label("Children's status").select_option("failed")
    await expect(children).to_have_count(1)
    await page.get_by_label("Children's status").select_option("")
    await expect(children).to_have_count(25)
    await button(page, "Older").click()
    await expect(children).to_have_count(5)


KILLED = """
import asyncio, pathlib
from agentserve import Agent, Context

shop = Agent("shop")

async def ship() -> str:
    if not pathlib.Path("again").exists():
        await asyncio.Event().wait()
    return "shipped"

@shop.skill(task=True, resume=True, chunks=str)
async def order(ctx: Context) -> str:
    await ctx.step("hold", str)
    await ctx.emit("Held. ")
    return await ctx.step("ship", ship)
"""


async def test_it_follows_a_task_through_a_reload_and_the_death_of_its_process(
    browse, reserve_port, stack, tmp_path
):
    (folder := tmp_path / "app").mkdir()
    (folder / "app.py").write_text(KILLED)
    port = reserve_port()

    async def start():
        options = ["--console", "--no-tls", "--no-grpc", "--lease", 1, "--port", port]
        server = ServerProcess(["run", "app.py", *options], folder)
        stack.callback(server.kill)
        return await asyncio.to_thread(server.ready)

    server = await start()
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        task = (await http.post(f"{server.addresses.http}/shop/-/tasks/order", json={})).json()["id"]
    page = await browse(f"{server.addresses.http}/console/#tasks/{task}")
    await expect(row(page, "ship, step, running")).to_be_visible()
    await page.reload()
    await expect(row(page, "ship, step, running")).to_be_visible()
    server.kill()
    (folder / "again").touch()
    await start()
    await expect(page.get_by_label("Result")).to_have_text('"shipped"')
    await expect(row(page, "succeeded")).to_have_count(2)
    await expect(page.get_by_label("Chunks")).to_have_text("Held.")
    await expect(page.locator("dt:text-is('Attempt') + dd")).to_have_text("2")
    await expect(page.locator("main").get_by_role("alert")).to_have_count(0)
