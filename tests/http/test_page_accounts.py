"""The status page in Chromium: usage, keys and copies."""

import asyncio
import time
from datetime import datetime, timedelta

from playwright.async_api import expect

from app.storage.sqlite import SqliteState
from app.storage.state import UsageKey
from tests.support.browser import BOSS, HOSTILE, button, serious_violations, sign_in, two_updates
from tests.support.waiting import eventually


async def test_usage_and_quotas_by_client_user_and_model(fleet, page):
    app = {"name": "app", "key": "app", "user_header": "X-User", "per_user": {"tokens_per_day": 5}}
    corral = await fleet.corral(await fleet.backend(), clients=[app, BOSS])
    last = (await corral.chat(headers={"X-Api-Key": "app", "X-User": HOSTILE})).answer.frames[-1]
    tokens = last["prompt_eval_count"] + last["eval_count"]
    await page.goto(f"{corral.url}/corral/")
    await sign_in(page, "boss")
    for choice, name in {"user": f"{HOSTILE} (app)", "model": "m:latest", "client": "app"}.items():
        await page.get_by_label("Usage by").select_option(label=f"by {choice}")
        await expect(page.locator("#usage td:not(:has(svg))")).to_have_text(
            [name, "1", str(tokens)]
        )
    await expect(page.locator("#usage rect")).to_have_count(1)
    await expect(page.locator("#quotas")).to_contain_text(f"{HOSTILE} (app){tokens} of 5")


async def test_usage_is_the_commands_and_a_slow_or_failed_reply_spoils_nothing_else(
    fleet, page, tmp_path
):
    store, oldest = SqliteState(file := tmp_path / "state.db"), int(time.time() // 3600) - 167
    await store.add_usage("", {UsageKey(oldest, "early", "", "m", "a"): [1, 2, 3, 0]}, {})
    await store.close()
    corral, gate = await fleet.corral(await fleet.backend(), state={"path": file}), asyncio.Event()

    async def slow(route):
        await gate.wait()
        await route.continue_()

    await page.route(
        "**/quotas", lambda route: route.fulfill(status=503, json={"error": "no quotas"})
    )
    await page.route("**/usage*model", slow)
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator("#usage")).to_contain_text("early15")
    await expect(page.locator("#quotas")).to_have_text("no quotas")
    await expect(page.locator("#keys")).to_have_text("No stored keys")
    for choice in ("by model", "by user"):
        await page.get_by_label("Usage by").select_option(label=choice)
    await expect(page.locator("#usage")).to_contain_text("early15")
    async with page.expect_response("**/usage*model"):
        gate.set()
    await two_updates(page)
    assert "early15" in await page.locator("#usage").text_content()


async def test_a_copy_outlives_its_page_and_what_cannot_be_copied_stops_nothing_else(fleet, page):
    a = await fleet.backend("m", "one", "two", "disputed")
    b, c = await fleet.backend(), await fleet.backend("disputed", weights="other")
    corral, gate = await fleet.corral(a, b, c), b.hold()
    await page.goto(f"{corral.url}/corral/")
    await button(page, "Sync b").click()
    await expect(page.locator("article").nth(1)).to_contain_text("Receiving one:latest from a")
    assert "Left out: " in page.questions[0]
    await page.reload()
    await button(page, "Sync c").click()
    copies = page.locator("#syncs li")
    await expect(copies).to_contain_text(["To c: waiting", "To b: copying, 0 of 2 models"])
    gate.set()
    await expect(copies).to_contain_text(["To c: failed, 3 of 3", "To b: failed, 2 of 2 models"])
    await expect(copies.last).to_contain_text("disputed")
    assert {"one:latest", "two:latest"} < b.library.models.keys()


async def test_the_first_key_asks_first_and_comes_with_a_set_up_to_copy(fleet, page):
    corral = await fleet.corral(await fleet.backend())
    await corral.chat()
    await eventually(lambda: corral.core.catalog.window("m:latest"))
    await page.context.grant_permissions(["clipboard-read"])
    await page.goto(f"{corral.url}/corral/")
    await page.get_by_label("Name").fill(HOSTILE)
    await page.get_by_label("Days until it expires").fill("90")
    await page.get_by_label("Tokens a day").fill("5000")
    page.agrees = False
    await button(page, "Add key").click()
    await eventually(lambda: page.questions)
    assert "locked out" in page.questions[0]
    assert (await corral.chat()).status == 200

    page.agrees = True
    await button(page, "Add key").click()
    await button(page, f"Copy key of {HOSTILE}").click()
    key = await page.evaluate("navigator.clipboard.readText()")
    assert (await corral.chat(headers={"X-Api-Key": key})).status == 200
    await page.get_by_role("combobox", name="Set-up for").select_option("openai")
    await expect(page.locator("pre")).to_contain_text(f'"{corral.url}/v1", api_key="{key}"')
    expiry = time.strftime("%Y-%m-%d", time.localtime(time.time() + 90 * 86400))
    await expect(page.locator("#keys")).to_contain_text(f"{HOSTILE}5,000{expiry[:7]}")
    assert not await serious_violations(page)
    await button(page, f"Revoke {HOSTILE}").click()
    await expect(page.locator("#keys")).to_have_text("No stored keys")
    await expect(page.locator("#keys")).to_be_focused()
    assert (await corral.chat(headers={"X-Api-Key": key})).status == 401

    await button(page, "Add key").click()
    await button(page, f"Copy key of {HOSTILE}").click()
    await button(page, f"Revoke {HOSTILE}").click()
    await expect(page.locator("#keys")).to_have_text("No stored keys")
    await button(page, "Add key").click()
    await expect(page.locator(".copyable button").first).to_have_text("Copy")


async def test_an_expired_key_looks_so_and_a_new_one_leaves_with_its_admin(fleet, page):
    corral = await fleet.corral(await fleet.backend(), clients=[BOSS])
    await corral.post("/corral/keys", {"name": "old", "expires": "1ms"}, {"X-Api-Key": "boss"})
    (old,) = (await corral.get("/corral/keys", {"X-Api-Key": "boss"})).json["keys"]
    expiry = datetime.fromisoformat(old["expires"])
    hours = 12 if expiry.hour >= 12 else -12  # to where the date is not UTC's
    browser = await page.context.new_cdp_session(page)
    await browser.send("Emulation.setTimezoneOverride", {"timezoneId": f"Etc/GMT{-hours:+}"})
    await page.goto(f"{corral.url}/corral/")
    await sign_in(page, "boss")
    local = expiry + timedelta(hours=hours)
    await expect(page.locator("#keys")).to_contain_text(f"expired {local:%Y-%m-%d}")
    await page.get_by_label("Name").fill("new")
    await button(page, "Add key").click()
    await page.locator("#made-keys code").select_text()
    key = await page.locator("#made-keys code").inner_text()
    await button(page, "Sign out").dispatch_event("click")
    await expect(page.get_by_label("API key")).to_be_focused()
    assert key not in await page.content()
