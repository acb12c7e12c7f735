"""The status page in Chromium."""

import asyncio

import pytest
from playwright.async_api import async_playwright, expect

from simulator.wire import Refusal
from tests.support.processes import program
from tests.support.waiting import eventually

HOSTILE = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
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
        page.on("dialog", lambda dialog: dialog.accept())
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
    await expect(page.locator("#problems")).to_contain_text("b: Down, as it refuses connections")
    await expect(page.locator("#problems")).to_be_in_viewport()
    assert await fits_the_screen(page)
    assert await page.locator("img").count() == 0

    await page.get_by_role("link", name="API").click()
    await expect(page.locator("main")).to_contain_text("POST /corral/reload")
    assert all(url.startswith(corral.url) for url in requested)


async def test_failures_stay_with_their_reasons_and_can_be_selected(fleet, page):
    corral = await fleet.corral(a := await fleet.backend())
    await corral.chat("a secret", model="absent", headers={"X-Request-Id": "the-first"})
    await corral.chat("a secret", model=HOSTILE)
    a.refusal = Refusal(400, "cannot read: a secret")
    await corral.chat("a secret")
    a.refusal = None
    await corral.chats(60)
    await page.goto(f"{corral.url}/corral/")
    refused, hostile, absent = (page.locator("#failures li").nth(n) for n in range(3))
    for fact in ("404", "model 'absent' not found", "· absent ·", "ID the-first"):
        await expect(absent).to_contain_text(fact)
    await expect(hostile).to_contain_text(HOSTILE)
    await expect(refused).to_contain_text("400 backend a refused it")
    assert "secret" not in await page.content()

    await absent.locator("code").select_text()
    await corral.chat(model="another")
    await expect(page.locator("#recent")).to_contain_text("another")
    assert await page.evaluate("getSelection().toString()") == "the-first"
    await page.evaluate("getSelection().empty()")
    await expect(page.locator("#failures")).to_contain_text("another")


async def test_a_drained_fleet_and_a_stopping_corral_are_problems(fleet, page):
    corral = await fleet.corral(a := await fleet.backend())
    gate, running = a.hold(), asyncio.ensure_future(corral.chat())
    await eventually(lambda: a.log)
    await page.goto(f"{corral.url}/corral/")
    await button(page, "Drain").click()
    problems = page.locator("#problems li")
    await expect(problems).to_have_text(["No backend is ready for requests.", "a: Drained"])
    stopping = asyncio.ensure_future(corral.proxy.app.finish(corral.proxy.force_stop))
    await expect(problems.first).to_contain_text("Corral is stopping")
    gate.set()
    await asyncio.gather(running, stopping)


@pytest.mark.parametrize("status", [200, 502, None], ids=["login page", "error page", "nothing"])
async def test_stale_data_looks_stale_at_the_foot_of_the_page(fleet, page, status):
    corral = await fleet.corral(*await fleet.pair())
    await page.goto(f"{corral.url}/corral/")
    await button(page, "Add key").scroll_into_view_if_needed()

    async def proxy(route):
        await (route.fulfill(status=status, body="<html>Oh") if status else route.abort())

    await page.route("**/status", proxy)
    notice = page.get_by_text("Corral is not answering. This is how it was at")
    await expect(notice).to_be_in_viewport()
    await expect(page.locator("h1")).not_to_be_in_viewport()
    await expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    await page.unroute("**/status")
    await expect(notice).to_be_hidden()
    await expect(page.locator("main")).to_have_css("filter", "none")


async def test_a_large_fleet_is_a_few_screens(fleet, page):
    names = [
        f"hf.co/some-organisation/A-Long-Model-Name-{n}-Instruct-GGUF:Q4_K_M" for n in range(50)
    ]
    corral = await fleet.corral(*[await fleet.backend(*names[n:]) for n in range(20)])
    await corral.chats(20, model=names[-1])
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator("#usage")).to_contain_text("anonymous")
    assert await page.evaluate("document.documentElement.scrollHeight") < 6 * PHONE["height"]
    await page.locator("#models").get_by_role("button", name="Show all 50").click()
    await expect(page.locator("#models tbody tr")).to_have_count(50)
    assert await fits_the_screen(page)


async def test_it_says_who_is_signed_in_and_lets_only_an_admin_drain(fleet, page):
    clients = [{"name": "user", "key": "user"}, BOSS]
    corral = await fleet.corral((await fleet.backend()).entry(name="rack/1"), clients=clients)
    await page.goto(f"{corral.url}/corral/")
    for wrong in ("wrong", "boss\u200b", "\u201cboss\u201d", "bo\x01ss"):
        await expect(page.get_by_role("alert")).to_have_text("This Corral needs a key.")
        await sign_in(page, wrong)
        await expect(page.get_by_role("alert")).to_have_text("That key is not known.")
        await button(page, "Sign out").click()
    await sign_in(page, " user ")
    await expect(page.locator("#account")).to_contain_text("Signed in as user")
    await expect(page.locator(".badge")).to_have_text("up")
    await expect(button(page, "Drain")).to_be_hidden()
    await expect(button(page, "Add key")).to_be_hidden()
    await button(page, "Sign out").click()
    await expect(page.locator("main")).to_be_hidden()
    await sign_in(page, "boss")
    await button(page, "Drain").click()
    await expect(page.locator(".badge")).to_have_text("draining")
    assert corral.core.pool.backends["rack/1"].is_draining


async def test_a_failed_drain_stays_and_a_double_click_drains(fleet, page):
    corral = await fleet.corral(*await fleet.pair())
    await page.goto(f"{corral.url}/corral/")
    await page.route("**/drain", lambda route: route.fulfill(status=503, json={"error": HOSTILE}))
    await button(page, "Drain").first.click()
    await two_updates(page)
    await expect(page.get_by_role("alert")).to_contain_text(f"Could not drain a: {HOSTILE}")

    await page.unroute("**/drain")
    await button(page, "Drain").first.click()
    await expect(page.get_by_role("alert")).to_be_empty()
    await button(page, "Undrain").dispatch_event("click", {"detail": 2})
    await two_updates(page)
    assert corral.core.pool.backends["a"].is_draining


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


async def test_a_backend_gets_what_it_lacks_at_a_click(fleet, page):
    a, b = await fleet.backend("m", "private"), await fleet.backend()
    corral, gate = await fleet.corral(a, b), b.hold()
    await page.goto(f"{corral.url}/corral/")
    card = page.locator("article").last
    await expect(card).to_contain_text("Lacks private:latest")
    await button(page, "Sync").click()
    await expect(card).to_contain_text("Receiving private:latest from a")
    gate.set()
    await eventually(lambda: "private:latest" in b.library.models)
    await expect(card).not_to_contain_text("private")


async def test_an_admin_adds_and_revokes_a_key(fleet, page):
    corral = await fleet.corral(await fleet.backend())
    await page.goto(f"{corral.url}/corral/")
    await page.get_by_label("Name").fill(HOSTILE)
    await page.get_by_label("Tokens a day").fill("5000")
    await button(page, "Add key").click()
    key = {"X-Api-Key": await page.locator("#notices code").inner_text()}
    assert (await corral.chat(headers=key)).status == 200
    await expect(page.locator("#keys")).to_contain_text(f"{HOSTILE}5,000")
    await button(page, "Revoke").click()
    await expect(page.locator("#keys")).to_have_text("No stored keys")
    assert (await corral.chat(headers=key)).status == 401


async def test_a_foreign_page_cannot_drain_a_backend(fleet, page):
    foreign = await fleet.backend(host="127.0.0.2")
    corral = await fleet.corral(await fleet.backend(), allowed_origins=["*"])
    await page.goto(foreign.url)
    posting = "url => fetch(url, {method: 'POST'}).then(response => response.status)"
    assert await page.evaluate(posting, f"{corral.url}/corral/backends/b/drain") == 403
