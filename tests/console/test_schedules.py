"""The console's schedules."""

import re

import pytest
from playwright.async_api import expect

from tests.support.console import HOSTILE, MARKUP, assert_contained, button, sign_in
from tests.support.console_lists import MALLORY, desk, send

pytestmark = pytest.mark.slow


def rows(page):
    return page.locator("main tbody tr")


async def test_a_caller_makes_one_through_a_reload_and_deletes_it(visit):
    page = await visit(desk(declares=True), "schedules", no_tls=True)
    await expect(page.get_by_text("Sign in to see your schedules")).to_be_visible()
    await sign_in(page, "ann")
    await expect(page.get_by_text("No schedules yet")).to_be_visible()
    await button(page, "New schedule").press("Enter")
    await expect(page.locator("main").get_by_label("Skill")).to_be_focused()
    await page.get_by_label("Cron line", exact=True).fill("0 16 * *")
    await page.get_by_label("Time zone").fill("Europe/London")
    await page.get_by_label("text string").fill("Tea")
    await page.get_by_label("times integer").fill("1.5")
    await page.reload()
    await button(page, "Create").click()
    await expect(page.get_by_role("alert")).to_contain_text("0 16 * *")
    await page.get_by_label("Cron line", exact=True).fill("0 16 29 2 *")
    await button(page, "Create").click()
    await expect(page.get_by_label("times integer")).to_have_attribute("aria-invalid", "true")
    await page.get_by_label("times integer").fill(str(2**70))
    await page.stop()
    await expect(page.locator(".liveness")).to_have_text("Reconnecting…")
    await page.restart()
    await expect(page.locator(".liveness")).to_have_text("Live")
    await button(page, "Create").dblclick()
    shown = rf'desk / remind{{"text":"Tea","times":{2**70}}}0 16 29 2 \*Europe/Londonin \d+ .*None yet'
    await expect(rows(page)).to_have_text([re.compile(shown)])

    for kind, label, value in (("every", "Every", "2"), ("at", "At, in your", "2200-01-02T03:04")):
        await button(page, "New schedule").click()
        await page.get_by_label("Runs").select_option(kind)
        await page.get_by_label(re.compile(f"^{label}")).fill(value)
        await page.get_by_label("text string").fill(kind)
        await button(page, "Create").click()
        await expect(button(page, "New schedule")).to_be_focused()
    await expect(rows(page).filter(has_text="Every 2 h")).to_be_visible()
    once = rows(page).filter(has_text=re.compile(r"Once, Jan 2, 2200, 3:04:00\sAM"))
    await button(once, "Delete").dblclick()
    await expect(button(once, "Really delete")).to_be_focused()
    await page.get_by_label("Filter schedules").focus()
    await button(once, "Delete").focus()
    for _ in ("pressed", "held"):
        await page.keyboard.down("Enter")
    await page.keyboard.up("Enter")
    assert await button(once, "Really delete").count() == 1
    await page.keyboard.press("Enter")
    await expect(rows(page)).to_have_count(2)
    left = (await send(page, "ann", "GET", "/-/schedules"))["schedules"]
    assert {one["params"]["text"] for one in left} == {"Tea", "every"}

    await sign_in(page, "mallory")
    await expect(page.get_by_text("No schedules yet")).to_be_visible()


async def test_an_operator_sees_everyones_and_the_declared_with_their_last_runs(visit):
    page = await visit(desk(declares=True), "schedules", no_tls=True)
    await sign_in(page, "olga")
    await expect(rows(page)).to_have_text([re.compile(r"0 7 29 2 \*Asia/Tokyo.*The skill's code$")])
    params = {"text": HOSTILE, "fails": True}
    made = await send(page, "mallory", "POST", "/-/schedules", skill="remind", params=params, every=3600)
    hers = rows(page).filter(has_text=MALLORY)
    await expect(hers).to_contain_text(f'{{"text":"{MARKUP}')
    await expect(hers).to_contain_text("None yet")
    await button(hers, "Delete").focus()
    await page.restart()
    page.server.runtime.tasks.repository.clock.skip(3601)
    await expect(hers.locator(".badge")).to_have_text("failed")
    await expect(button(hers, "Delete")).to_be_focused()
    task = (await send(page, "olga", "GET", f"/-/schedules/{made['id']}"))["task"]
    await expect(hers.locator("[data-label='Last run'] a")).to_have_attribute("href", f"#tasks/{task}")
    await assert_contained(page)

    await page.get_by_label("Filter schedules").fill("__proto__")
    await page.reload()
    await expect(page.get_by_text("1 of 2 schedules")).to_be_visible()
    await send(page, "mallory", "DELETE", f"/tasks/{task}")
    await expect(hers).to_contain_text("its task is deleted")


async def test_the_local_user_is_told_how_to_have_one_and_then_sees_it(visit, sample):
    page = await visit(sample, "schedules", no_tls=True, local_operator=True)
    await expect(page.get_by_text("No skill of this server has schedules")).to_be_visible()
    await page.restart(desk(guarded=False, declares=True))
    await expect(rows(page)).to_contain_text(["The skill's code"])
    await expect(button(page, "New schedule")).to_be_visible()
