"""The status page in Chromium: the timeline."""

import time

from playwright.async_api import expect

from simulator.past import store_a_day
from tests.support.browser import HOSTILE, button, fits_the_screen, serious_violations, tab_to


async def test_a_keyboard_on_a_phone_finds_why_a_request_of_yesterday_was_slow(
    fleet, page, tmp_path
):
    await store_a_day(state := tmp_path / "state.db", time.time())
    corral = await fleet.corral(await fleet.backend(), state={"path": state})
    await corral.chat(model=HOSTILE, headers={"X-Request-Id": "odd"})
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator(".strip")).to_contain_text(["Requests", "wait", "simulated-desktop"])
    for state in ("busy", "loading", "down", "paused", "asleep"):
        assert await page.locator(f".lane rect.{state}").count()

    await tab_to(page, page.get_by_label("Stretch of time"))
    await page.keyboard.press("Home")
    for _ in range(10):
        await page.keyboard.press("ArrowRight")
    await expect(page.locator("#stretch")).to_contain_text("waits of up to 45 s")
    slowest = page.locator("#past li").first
    await expect(slowest).to_contain_text("in the queue")
    await tab_to(page, slowest.get_by_role("button"))
    await page.keyboard.press("Enter")
    await expect(slowest).to_contain_text("requests from simulated-scripts")
    await expect(slowest.locator(".breakdown li").first).to_contain_text("queue4")
    assert await fits_the_screen(page)
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        assert not await serious_violations(page)

    await button(page, "Whole period").click()
    await page.locator(".lane").first.click(position={"x": 100, "y": 5})
    await expect(page.locator("#stretch")).to_contain_text("paused: simulated-desktop")
    await page.get_by_label("Request ID").fill("odd")
    await expect(page.locator("#past li")).to_contain_text([HOSTILE])
