"""The status page in Chromium."""

import pytest
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import async_playwright, expect

from tests.support.processes import program

HOSTILE = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LONG_NAMES = [f"hf.co/some-organisation/A-Long-Name-{n:02}-Instruct-GGUF:Q4_K_M" for n in range(50)]
PHONE = {"width": 360, "height": 700}
BOSS = {"name": "boss", "key": "boss", "admin": True}

expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    chromium = program("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page, errors = await browser.new_page(viewport=PHONE), []
        page.on("pageerror", errors.append)
        page.questions, page.agrees = [], True

        def answer(dialog):
            page.questions.append(dialog.message)
            return dialog.accept() if page.agrees else dialog.dismiss()

        page.on("dialog", answer)
        yield page
        assert await page.locator("img").count() == 0, "a name became markup"
        await browser.close()
    assert not errors


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def sign_in(page, key):
    await page.get_by_label("API key").fill(key)
    await button(page, "Use").click()


async def fits_the_screen(page):
    return await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


async def two_updates(page):
    for _ in range(3):
        await page.wait_for_event("response", lambda response: response.url.endswith("/status"))


async def serious_violations(page):
    found = (await Axe().run(page)).response["violations"]
    serious = (each for each in found if each["impact"] in ("serious", "critical"))
    return [(each["id"], each["nodes"][0]["html"]) for each in serious]


async def tab_to(page, target):
    """By the keyboard alone."""
    await expect(target).to_be_visible()
    for _ in range(120):
        if await target.evaluate("node => node === document.activeElement"):
            return
        await page.keyboard.press("Tab")
    raise AssertionError("the keyboard never reaches it")
