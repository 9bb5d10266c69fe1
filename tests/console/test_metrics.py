"""The view of metrics, with the figures of real calls."""

import re

import pytest
from playwright.async_api import expect

from agentserve import Agent, APIKeys, Context, Principal, Problem
from tests.support.console import MARKUP, PHONE, assert_contained, button, choose, loaded, sign_in
from tests.support.waiting import until
from tests.support.wires.http import http_client

pytestmark = pytest.mark.slow


def shop():
    agent = Agent("shop")

    @agent.skill
    async def write(ctx: Context, code: str = "") -> None:
        if code:
            raise Problem(409, code=code)
        ctx.usage(model=f'{MARKUP}"}} 7\n\\', input_tokens=1000, output_tokens=20, cost=0.25)

    @agent.skill(task=True, resume=True)
    async def order(ctx: Context) -> None:
        await ctx.step("think", lambda: ctx.usage(model="m", input_tokens=7, cost=2) and None)
        await ctx.ask("Sure?", bool)

    return agent


async def post(page, path, times=1, key=None, **params):
    async with http_client(page.server) as http:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        return [await http.post(path, json=params, headers=headers) for _ in range(times)]


def skills(page):
    return page.get_by_role("table", name="By skill").locator("tbody button")


async def has_row(page, name, *figures):
    """Calls, failures, tokens in and out, and cost."""
    row = page.get_by_role("table", name="By skill").locator("tr", has=button(page, name))
    await expect(row.locator("td:is(:nth-child(3), :nth-child(4), :nth-child(n+7))")).to_have_text(figures)


def chart(page, title):
    return page.get_by_role("region", name=title, exact=True)


async def says(page, **summaries):
    for title, text in summaries.items():
        await expect(chart(page, title).locator("> p")).to_have_text(re.compile(f"^{re.escape(text)} in \\d"))


async def test_figures_outlast_another_view_a_reload_and_a_restart(visit):
    page = await visit(shop(), "metrics")
    await loaded(page)
    await post(page, "/shop/write", 3)
    await post(page, "/shop/write", 2, code="sold-out")
    await post(page, "/shop/nothing")
    await has_row(page, "shop/write", "5", "2", "3,000", "60", "0.75")
    await button(page, "shop/write").click()
    assert page.url.endswith("#metrics?skill=shop%2Fwrite")
    await says(page, Calls="5 calls", Errors="2 sold-out", Tokens="3,000 in and 60 out", Cost="0.75 spent")
    await expect(page.locator(".tiles")).to_contain_text("Failed240% of calls, 2 sold-out")
    await expect(chart(page, "Errors").locator(".u-label")).to_have_text(["Time", "sold-out"])

    await choose(page, "Search")
    await post(page, "/shop/write")
    await page.go_back()
    await says(page, Calls="6 calls")
    await expect(button(page, "shop/write")).to_have_attribute("aria-pressed", "true")
    await page.reload()
    await says(page, Calls="6 calls", Cost="1 spent")

    # More calls than before, so that no count falls to betray the restart.
    await page.route("**/metrics", lambda route: route.abort())
    await expect(page.locator(".metrics .problem")).to_be_visible()
    await page.restart()
    await post(page, "/shop/write", 5)
    await post(page, "/shop/write", 2, code="sold-out")
    await page.unroute("**/metrics")
    await has_row(page, "shop/write", "7", "2", "5,000", "100", "1.25")
    await says(page, Calls="13 calls", Errors="4 sold-out", Cost="2.25 spent")
    await chart(page, "Calls").get_by_text("As a table").click()
    await expect(
        chart(page, "Calls").locator("details td:last-child", has_text=re.compile("^[1-9]"))
    ).not_to_have_count(0)

    await page.restart(no_metrics=True)
    await expect(page.get_by_text("This server keeps no metrics")).to_be_visible()
    await expect(page.locator(".tiles")).to_be_hidden()


async def test_a_task_counts_once_and_its_suspension_is_no_error(visit):
    page = await visit(shop(), "metrics")
    await loaded(page)
    (accepted,) = await post(page, "/shop/order")
    await has_row(page, "shop/order", "0", "0", "7", "0", "2")
    await page.restart()  # hands the task back, so that a second attempt ends it
    task = f"/tasks/{accepted.json()['id']}"
    async with http_client(page.server) as http:

        async def asked():
            return (await http.get(task)).json().get("question")

        question = await until(asked)
    await post(page, f"{task}/answer", question=question["id"], data=True)
    await has_row(page, "shop/order", "1", "0", "0", "0", "0")
    await says(page, Calls="1 call", Errors="No errors", Cost="2 spent")


async def test_a_retry_after_is_waited_out_also_when_the_tab_comes_back(visit):
    page = await visit(shop(), "metrics")
    await loaded(page)
    await page.clock.install()
    await page.reload()
    await loaded(page)
    await page.evaluate("""() => {
        window.asked = 0;
        const refusal = JSON.stringify({ status: 429, detail: "Not so often.", retry_after: 1800 });
        window.fetch = async () => (asked++, new Response(refusal, { status: 429 }));
    }""")
    await page.clock.fast_forward("00:10")
    await expect(page.get_by_text("Not so often.")).to_be_visible()
    await page.clock.fast_forward("20:00")
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    assert await page.evaluate("asked") == 1
    await page.clock.fast_forward("11:00")
    await page.wait_for_function("() => asked === 2")


async def test_a_cancelled_task_has_not_failed(visit):
    page = await visit(shop(), "metrics")
    (accepted,) = await post(page, "/shop/order")
    await has_row(page, "shop/order", "0", "0", "7", "0", "2")
    await post(page, f"/tasks/{accepted.json()['id']}/cancel")
    await expect(page.locator(".tiles")).to_contain_text("1 cancelled")
    await has_row(page, "shop/order", "1", "0", "7", "0", "2")


async def test_an_operator_sees_what_others_see_as_private(visit):
    async def work(ctx: Context) -> None:
        ctx.usage(cost=3)

    keys = {"ann": Principal("ann", tenant="acme"), "ops": Principal("ops", ["agentserve:operate:all"])}
    agent = Agent("books", skills=[work], tenant="acme")
    page = await visit([shop(), agent], "metrics", auth=APIKeys(keys | {"bob": Principal("bob")}))
    await loaded(page)
    await sign_in(page, "ops")
    await post(page, "/tenants/acme/books/work", 2, key="ann")
    await has_row(page, "acme/books/work", "2", "0", "0", "0", "6")
    await sign_in(page, "bob")
    await has_row(page, "(private)", "2", "0", "0", "0", "6")
    await says(page, Cost="0 spent")
    assert "books" not in await page.evaluate("view.innerHTML + JSON.stringify(sessionStorage)")


async def test_a_thousand_skills_and_hostile_codes(visit):
    agent = shop()
    for number in range(1000):

        async def spend(ctx: Context, cost: int) -> None:
            ctx.usage(cost=cost)

        agent.skill(id=f"s{number}")(spend)
    page = await visit(agent, "metrics?sort=__proto__&minutes=constructor")
    await page.set_viewport_size(PHONE)
    await loaded(page)
    codes = [MARKUP, "__proto__", 'a"} 1\n\\n', "w" * 64, "x", "y"]
    async with http_client(page.server) as http:
        for number in range(1000):
            await http.post(f"/shop/s{number}", json={"cost": number})
    for index, code in enumerate(codes):
        await post(page, "/shop/write", len(codes) - index, code=code)
    await has_row(page, "shop/write", "21", "21", "0", "0", "0")
    await says(page, Cost="499,500 spent")
    for told in (f"6 {MARKUP}", "5 __proto__", '4 a"} 1 \\n', "3 with other codes"):
        await expect(chart(page, "Errors")).to_contain_text(told)
    await button(page, "Cost").press("Enter")
    await expect(skills(page).first).to_have_text("shop/s999")
    await expect(skills(page)).to_have_count(50)
    await page.get_by_label("Find a skill").fill("s123")
    await page.reload()
    await expect(skills(page)).to_have_text(["shop/s123"])
    await assert_contained(page)


async def test_percentiles_of_a_histogram_leave_out_the_accepting_of_tasks(visit):
    page = await visit(shop(), "metrics")
    labels = 'agent="a",skill="s",transport="http"'
    counts = {"0.001": 200, "0.025": 298, "2.5": 299, "+Inf": 300}
    lines = [f'agentserve_call_duration_seconds_bucket{{{labels},le="{le}"}} {n}' for le, n in counts.items()]
    lines += [
        f'agentserve_calls_total{{{labels},code="{code}"}} {n}'
        for code, n in (("ok", 100), ("accepted", 200))
    ]
    lines += ['agentserve_calls_total{agent="a",code="suspended",skill="s",transport="task"} 9']
    script = """async (text) => {
        const { read, bySkill, failed, percentile } = await import("/-/console/metrics/figures.js");
        const figures = bySkill((await read(text)).rows).get("a/s");
        return [figures.calls, failed(figures), ...[0.5, 0.99, 1].map((share) => percentile(figures, share))];
    }"""
    assert await page.evaluate(script, "\n".join(lines)) == [100, 0, 0.025, 2.5, float("inf")]


async def test_history_is_bounded_loses_no_count_and_takes_none_from_another_replica(visit):
    """An hour of a thousand busy skills cannot be waited for, so the page is handed the readings and the time."""
    page = await visit(shop(), "search")
    await loaded(page)
    script = """async () => {
        const history = (await import("/-/console/metrics/history.js")).callersHistory();
        const began = Date.now();
        let now = began;
        Date.now = () => now;
        async function read(started, calls, seconds = 2) {
            const line = (_, n) => `agentserve_calls_total{agent="a",code="ok",skill="s${n}",transport="t"} ${calls}`;
            const lines = [...Array.from({ length: 1000 }, line), `agentserve_start_time_seconds ${started}`];
            window.fetch = async () => new Response(lines.join("\\n"));
            now += seconds * 1000;
            await history.watch(new AbortController().signal);
            history.stop();
            const [{ figures }] = history.steps("a/s7", began, now - began, 1);
            const key = Object.keys(sessionStorage).find((one) => one.endsWith(" metrics"));
            const spans = JSON.parse(sessionStorage[key]).skills.flatMap(([, series]) => series);
            return [Math.round(figures.calls ?? 0), spans.length < 6100];
        }
        for (let calls = 1; calls < 10; calls++) await read(1, calls);
        return [await read(1, 10), await read(2, 500), await read(2, 503), await read(2, 503, 3700)];
    }"""
    assert await page.evaluate(script) == [[9, True], [9, True], [12, True], [0, True]]
