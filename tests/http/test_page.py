"""The status page in Chromium: the fleet, and its failures."""

import asyncio
from datetime import datetime

import pytest
from playwright.async_api import expect

from simulator.wire import Refusal
from tests.support.browser import (
    BOSS,
    HOSTILE,
    LONG_NAMES,
    PHONE,
    button,
    fits_the_screen,
    serious_violations,
    sign_in,
    tab_to,
    two_updates,
)
from tests.support.waiting import eventually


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
    await expect(page.locator(".route").first).to_have_css("overflow-wrap", "normal")
    assert await fits_the_screen(page)
    assert not await serious_violations(page)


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
    await expect(page.locator("#failures")).to_contain_text("another")
    await two_updates(page)
    assert await page.evaluate("getSelection().toString()") == "the-first"


async def test_a_drained_fleet_and_a_stopping_corral_are_problems(fleet, page):
    corral = await fleet.corral(a := await fleet.backend())
    gate, running = a.hold(), asyncio.ensure_future(corral.chat())
    await eventually(lambda: a.log)
    await page.goto(f"{corral.url}/corral/")
    await button(page, "Drain a").click()
    problems = page.locator("#problems li")
    await expect(problems).to_have_text(
        ["No backend is ready for requests.", "a: Draining, with 1 in flight"]
    )
    stopping = asyncio.ensure_future(corral.proxy.app.finish(corral.proxy.force_stop))
    await expect(problems.first).to_contain_text("Corral is stopping")
    gate.set()
    await asyncio.gather(running, stopping)
    await expect(problems.last).to_have_text("a: Drained, and safe to switch off")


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
    await expect(page.locator("#content")).to_have_css("filter", "grayscale(1)")
    await page.unroute("**/status")
    await expect(notice).to_be_hidden()
    await expect(page.locator("#content")).to_have_css("filter", "none")


async def test_on_a_large_fleet_a_phone_and_a_keyboard_show_what_runs_where(fleet, page):
    names = LONG_NAMES
    backends = [await fleet.backend(*names[n:]) for n in range(20)]
    corral = await fleet.corral(*[e.entry(slots=1) for e in backends], health={"interval": "1s"})
    await corral.chats(20, model=names[0])
    gates, on_t = [each.hold() for each in backends[-2:]], {"X-Corral-Backend": "t"}
    running = asyncio.gather(
        corral.chats(3, model=names[-1], headers=on_t),
        corral.chat(model=names[30], headers={"X-Corral-Backend": "s"}),
    )
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator("#usage")).to_contain_text("anonymous")
    rows = page.locator("#models tbody tr")
    await expect(rows.nth(0)).to_contain_text(
        "Name-30-Instruct-GGUF:Q4_K_M1 runnings \u00d7 1".lower()
    )
    await expect(rows.nth(1)).to_contain_text("1 running, 2 queuedt \u00d7 1")
    assert await page.evaluate("document.documentElement.scrollHeight") < 8 * PHONE["height"]

    await tab_to(page, button(page, "t"))
    await page.keyboard.press("Enter")
    await expect(page.locator(".work")).to_contain_text(
        f"{names[-1].lower()} for 127.0.0.1: loading"
    )
    await tab_to(page, button(page, "Pause t"))
    await page.keyboard.press("Enter")
    await expect(button(page, "Resume t")).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(button(page, "Pause t")).to_be_focused()
    assert not await serious_violations(page)
    buttons = await page.get_by_role("button").evaluate_all(
        "all => all.map(each => [each.ariaLabel ?? each.innerText, each.offsetHeight])"
    )
    assert min(height for _, height in buttons) >= 36
    names_of_actions = [name for name, _ in buttons if "Name-" not in name.title()]
    assert len(set(names_of_actions)) == len(names_of_actions)

    await button(page, "Show all 50 models").click()
    await expect(rows).to_have_count(50)
    assert await fits_the_screen(page)
    for gate in gates:
        gate.set()
    await running


async def test_a_lack_of_memory_is_told_from_a_crash_and_repeats_are_grouped(fleet, page):
    a, b, c = [await fleet.backend() for _ in range(3)]
    entries = [each.entry(tier=n, slots=1) for n, each in enumerate((a, b, c))]
    corral = await fleet.corral(*entries, queue={"max_requests": 0})
    a.refusal = c.refusal = Refusal(500, a.spec.out_of_memory_message)
    b.refusal = Refusal(500, b.spec.crash_message)
    assert (await corral.chat()).status == 502
    gate, on_b = b.hold(), {"X-Corral-Backend": "b"}
    hung = asyncio.ensure_future(corral.chat(headers=on_b))
    await eventually(lambda: len(b.log) == 2)
    await corral.chats(35, headers=on_b)
    await corral.get("/api/wrong")
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator("#problems")).to_contain_text(
        "m:latest could not be loaded: a ran out of memory (status 500); c ran out of memory"
    )
    await two_updates(page)
    hung.cancel()
    await button(page, "Show all 4 failures").click()
    await expect(page.locator("#failures li")).to_contain_text(
        [
            "Gave up the caller gave up before backend b had answered",
            "404 unknown route",
            "(35 times)",
            "Attempt 1: a ran out of memory (status 500)Attempt 2: b had the model crash",
        ]
    )
    gate.set()


async def test_nothing_moves_under_the_pointer_and_a_selection_freezes_nothing(fleet, page):
    a, b, c = [await fleet.backend() for _ in range(3)]
    corral = await fleet.corral(a, b, c)
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator(".badge")).to_have_count(3)
    box = await button(page, "Drain b").bounding_box()
    for label in ("Undrain b", "Drain b", "Undrain b"):
        await page.mouse.click(box["x"] + 10, box["y"] + 10)
        await expect(button(page, label)).to_be_visible()
        await page.wait_for_timeout(600)  # or it would be a double click
        assert (await button(page, label).bounding_box())["y"] == pytest.approx(box["y"], abs=1)
    assert [each.is_draining for each in corral.core.pool.backends.values()] == [False, True, False]

    await page.locator("article footer span").first.select_text()
    await a.kill()
    await expect(page.locator(".badge")).to_have_text(["down", "drained", "up"])
    assert await page.evaluate("getSelection().toString()") == "Ollama 0.24.0"


async def test_an_owner_wakes_and_pauses_only_their_own_machine(fleet, page):
    desk, other, switch = [await fleet.backend() for _ in range(3)]
    ana = {"name": "ana", "networks": ["127.0.0.1"], "owns": ["a"]}
    corral = await fleet.corral(desk.entry(wake={"url": f"{switch.url}/on"}), other, clients=[ana])
    await desk.kill()
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator(".controls button")).to_have_text(["Pause", "Pause 2 h", "Wake"])
    await expect(page.locator("#problems")).to_be_empty()
    await button(page, "Wake a").click()
    await eventually(lambda: switch.log)
    await desk.start()
    await expect(page.locator(".badge").first).to_have_text("up")
    await button(page, "Pause 2 h a").click()
    await expect(page.locator("article").first).to_contain_text("Paused until")
    until = (await corral.post("/corral/backends/a/pause", {"for": "30d"})).json["until"]
    date = datetime.fromisoformat(until)
    await expect(page.locator("article").first).to_contain_text(f"{date:%b} {date.day}, {date:%Y}")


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
    await expect(button(page, "Drain rack/1")).to_be_hidden()
    await expect(button(page, "Add key")).to_be_hidden()
    await button(page, "Sign out").click()
    await expect(page.locator("#content")).to_be_hidden()
    await sign_in(page, "boss")
    await button(page, "Drain rack/1").click()
    await expect(page.locator(".badge")).to_have_text("drained")
    assert corral.core.pool.backends["rack/1"].is_draining


async def test_a_failed_drain_stays_and_a_double_click_drains(fleet, page):
    corral = await fleet.corral(*await fleet.pair())
    await page.goto(f"{corral.url}/corral/")
    await page.route("**/drain", lambda route: route.fulfill(status=503, json={"error": HOSTILE}))
    await button(page, "Drain a").click()
    await two_updates(page)
    await expect(page.get_by_role("alert")).to_contain_text(f"Could not drain a: {HOSTILE}")

    await page.route(
        "**/pause", lambda route: route.fulfill(status=503, json={"error": "no " * 500})
    )
    for name in ("Pause a", "Pause b", "Pause 2 h a"):
        await button(page, name).dispatch_event("click")
    await two_updates(page)
    assert (await page.get_by_role("alert").bounding_box())["height"] < PHONE["height"] / 3
    for name in ("rest a", "pause b", "pause a"):
        await button(page, f"Dismiss {name}").click()
    await expect(page.locator("#notices")).to_be_focused()

    await page.unroute("**/drain")
    await button(page, "Drain a").click()
    await expect(page.get_by_role("alert")).to_be_empty()
    await button(page, "Undrain a").dispatch_event("click", {"detail": 2})
    await two_updates(page)
    assert corral.core.pool.backends["a"].is_draining


async def test_a_status_that_comes_late_does_not_undo_a_newer_one(fleet, page):
    corral, asked = await fleet.corral(*await fleet.pair()), asyncio.Queue()
    await page.goto(f"{corral.url}/corral/")
    await expect(page.locator(".badge")).to_have_text(["up", "up"])
    await page.route("**/status", lambda route: asked.put_nowait(route))
    late = await asked.get()
    before = await late.fetch()
    await button(page, "Drain a").click()
    await (await asked.get()).continue_()
    await expect(page.locator(".badge")).to_have_text(["drained", "up"])
    await late.fulfill(response=before)
    await asked.get()  # it asks again only once it has dealt with that
    assert await page.locator(".badge").all_inner_texts() == ["drained", "up"]


async def test_a_foreign_page_cannot_drain_a_backend(fleet, page):
    foreign = await fleet.backend(host="127.0.0.2")
    corral = await fleet.corral(await fleet.backend(), allowed_origins=["*"])
    await page.goto(foreign.url)
    posting = "url => fetch(url, {method: 'POST'}).then(response => response.status)"
    assert await page.evaluate(posting, f"{corral.url}/corral/backends/b/drain") == 403
