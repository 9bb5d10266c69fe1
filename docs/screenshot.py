"""Makes console.png again, from a real server in Chromium: `.venv/bin/python docs/screenshot.py [FILE]`."""

import asyncio
import io
import shutil
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from PIL import Image
from playwright.async_api import async_playwright

from agentserve import Agent, Context, Conversation, Message, Server, Step

shop = Agent("shop")
bank_is_down = [True, True, False]


async def work(seconds: float) -> None:
    await asyncio.sleep(seconds)


async def pay_back() -> str:
    await work(0.3)
    if bank_is_down.pop(0):
        raise ConnectionError("The bank did not answer")
    return "tr_81f2"


@shop.skill
async def chat(message: Message, talk: Conversation) -> str:
    return message.text


@shop.skill(task=True)
async def audit(line: int) -> None:
    await work(0.3 + line * 0.2)


@shop.skill(task=True, resume=True, signals={"paid": int})
async def refund(ctx: Context) -> None:
    await ctx.step("look up order", work, 0.3)
    await ctx.step("ask the model", work, 0.8)
    await ctx.usage(model="small", input_tokens=1840, output_tokens=212, cost=0.0042)
    await ctx.approval("Refund order 7?")
    for child in [await ctx.submit("audit", {"line": line}) for line in range(2)]:
        await child.result()
    await ctx.step(Step("pay back", attempts=3, backoff=0.2), pay_back)
    await ctx.wait_for("paid", timeout=timedelta(days=7))


async def main(file: Path, state: str) -> None:
    options = {"no_tls": True, "no_grpc": True, "no_unix": True, "console": True, "local_operator": True}
    server = Server(shop, port=0, mqtt="off", state_dir=state, grace=0, **options)
    async with server, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1440, "height": 770})
        page.set_default_timeout(120_000)
        task = await (await page.request.post(f"{server.addresses.http}/shop/refund")).json()
        await page.goto(f"{server.addresses.http}/console/#tasks/{task['id']}")
        await page.get_by_role("button", name="Approve", exact=True).click(delay=700)
        await page.get_by_role("treeitem").filter(has_text="paid").wait_for()
        await page.get_by_text("Send the signal").click()  # folds its form away
        await page.get_by_role("treeitem").filter(has_text="pay back").click()
        await page.get_by_text("tr_81f2").wait_for(state="attached")
        await page.evaluate("document.activeElement.blur(); view.scrollTo(0, 0)")
        picture = Image.open(io.BytesIO(await page.screenshot()))
        await browser.close()
    picture.convert("RGB").quantize().save(file, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(
            main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("console.png"), folder)
        )
