"""The status page in Chromium: the timeline."""

import time
from collections import Counter

from playwright.async_api import expect

from app.features.history.store import HistoryStore
from simulator.past import store_a_day
from tests.support.browser import (
    HOSTILE,
    LONG_NAMES,
    button,
    fits_the_screen,
    serious_violations,
    tab_to,
)


async def store_busy_days(state, names):
    now, store = int(time.time() // 60), HistoryStore(state)
    minutes = range(now - 24 * 60, now)
    await store.add([], {(m, e): Counter(seen=60, busy=m % 60) for m in minutes for e in names})
    await store.close()


async def test_a_keyboard_on_a_phone_finds_why_a_request_of_yesterday_was_slow(
    fleet, page, tmp_path
):
    await store_a_day(state := tmp_path / "state.db", time.time())
    backends = [(await fleet.backend(*LONG_NAMES[n:])).entry() for n in range(20)]
    await store_busy_days(state, [each["name"] for each in backends])
    settings = {"state": {"path": state}, "health": {"interval": "1s"}}
    corral = await fleet.corral(*backends, **settings)
    await corral.chat(model=HOSTILE, headers={"X-Request-Id": "odd"})
    await corral.stop()
    corral = await fleet.corral(*backends, **settings)
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator(".strip")).to_contain_text(["Requests", "wait", "simulated-desktop"])
    await tab_to(page, button(page, "Show all 23 lanes"))
    await page.keyboard.press("Enter")
    await expect(page.locator(".lane")).to_have_count(23)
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


async def test_the_row_under_the_pointer_does_not_stay_for_another_search(fleet, page):
    corral = await fleet.corral(await fleet.backend())
    await corral.chat()
    await corral.chat(model="absent")
    await page.goto(f"{corral.url}/corral/")
    rows = page.locator("#past li")
    await rows.filter(has_text="m:latest").hover()
    async with page.expect_response("**/requests?*failed*"):
        # With no update of status in between, which would empty the list.
        await page.route("**/status", lambda route: None)
        await page.wait_for_event("request", lambda request: request.url.endswith("/status"))
        await page.get_by_label("Requests to list").select_option("failed")
    await expect(rows).to_have_count(1)
    await expect(rows).to_contain_text("absent")
