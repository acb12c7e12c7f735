"""The status page in Chromium."""

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.processes import program

HOSTILE = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page, errors = await browser.new_page(viewport={"width": 360, "height": 700}), []
        page.on("pageerror", errors.append)
        yield page
        await browser.close()
    assert not errors


async def test_it_shows_the_fleet_on_a_phone_with_hostile_text_as_text(fleet, page):
    a, b = await fleet.backend(version=HOSTILE), await fleet.backend()
    a.library.add(f"{HOSTILE}://host/space/model")
    corral, requested = await fleet.corral(a.entry(name=HOSTILE), b), []
    await b.kill()
    await corral.chat()
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(f"{corral.url}/corral")
    await expect(page.locator("h3").first).to_have_text(HOSTILE)
    await expect(page.locator("#models")).to_contain_text(f"{HOSTILE}://host/space/model")
    await expect(page.locator("#recent")).to_contain_text("m:latest")
    await expect(page.locator(".reason").last).to_contain_text("refuses connections")
    assert await page.locator("img").count() == 0
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360

    await page.get_by_role("link", name="API").click()
    await expect(page.locator("main")).to_contain_text("POST /corral/reload")
    assert all(url.startswith(corral.url) for url in requested)


async def test_it_asks_for_a_key_and_lets_only_an_admin_drain(fleet, page):
    clients = [{"name": "user", "key": "user"}, {"name": "boss", "key": "boss", "admin": True}]
    corral = await fleet.corral((await fleet.backend()).entry(name="rack/1"), clients=clients)

    async def use(key):
        await page.get_by_label("API key").fill(key)
        await page.get_by_role("button", name="Use").click()

    await page.goto(f"{corral.url}/corral/")
    await use("wrong")
    await expect(page.get_by_role("alert")).to_have_text("That key is not known.")
    await use("user")
    await expect(page.locator(".badge")).to_have_text("up")
    await expect(page.get_by_role("button", name="Drain")).to_be_hidden()
    await page.get_by_role("button", name="Key").click()
    await use("boss")
    await page.get_by_role("button", name="Drain").click()
    await expect(page.locator(".badge")).to_have_text("draining")
    assert corral.core.pool.backends["rack/1"].is_draining


async def test_a_foreign_page_cannot_drain_a_backend(fleet, page):
    foreign = await fleet.backend(host="127.0.0.2")
    corral = await fleet.corral(await fleet.backend(), allowed_origins=["*"])
    await page.goto(foreign.url)
    posting = "url => fetch(url, {method: 'POST'}).then(response => response.status)"
    assert await page.evaluate(posting, f"{corral.url}/corral/backends/b/drain") == 403
