import shutil
import socket

import pytest
from playwright.async_api import async_playwright, expect

BROWSER = "chromium-headless-shell"  # as Playwright itself would choose

expect.set_options(timeout=30_000)


@pytest.fixture
def reserve_port():
    """Gives a port that is bound but not listening, so that nothing else is given it between two servers."""
    held = []

    def reserve():
        held.append(socket.socket())
        held[-1].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held[-1].bind(("127.0.0.1", 0))
        return held[-1].getsockname()[1]

    yield reserve
    for reservation in held:
        reservation.close()


@pytest.fixture
async def browse(stack):
    """Opens a URL in a page that shares nothing with any other. Any error in the page fails the test."""
    errors, browser = [], None

    async def open_page(url):
        nonlocal browser
        if browser is None:
            playwright = await stack.enter_async_context(async_playwright())
            browser = await playwright.chromium.launch(executable_path=shutil.which(BROWSER) or BROWSER)
            stack.push_async_callback(browser.close)
        page = await browser.new_page(ignore_https_errors=True)
        stack.push_async_callback(page.close)
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        await page.goto(url)
        return page

    yield open_page
    assert errors == []


@pytest.fixture
def visit(serve, browse, reserve_port, tmp_path):
    """Serves agents and opens their console.

    The page has its `server`, and `await page.stop()` and `await page.restart()`, which starts another on the same
    port and state, perhaps with other agents or options.
    """

    async def open_page(agents, fragment="", **options):
        options = {"console": True, "state_dir": tmp_path / ".agentserve", "port": reserve_port()} | options
        server = await serve(agents, **options)
        page = await browse(f"{server.addresses.http}/console/#{fragment}")

        async def stop():
            await page.server.__aexit__(None, None, None)

        async def restart(agents=agents, **changed):
            await stop()
            page.server = await serve(agents, **options | changed)

        page.server, page.stop, page.restart = server, stop, restart
        return page

    return open_page
