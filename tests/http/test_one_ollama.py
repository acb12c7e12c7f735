import pytest


async def test_listings_cover_the_fleet_once_and_keep_unknown_fields(fleet):
    a, b = await fleet.backend("m", "x", version="0.24.0"), await fleet.backend(version="0.9.6")
    b.library.add("y", capabilities=["tools"], modified_at="2026-06-01T00:00:00+02:00", digest="ab")
    corral = await fleet.corral(a, b)
    models = (await corral.get("/api/tags")).json["models"]
    assert [each["name"] for each in models] == ["y:latest", "m:latest", "x:latest"]
    assert (models[0]["capabilities"], len(models[0]["digest"])) == (["tools"], 12)
    assert (await corral.get("/api/version")).json == {"version": "0.9.6"}
    for model in models:
        assert (await corral.post("/api/show", {"model": model["name"]})).json["details"]


async def test_stop_unloads_everywhere_even_while_every_slot_is_taken(fleet):
    a, b = await fleet.pair(tokens_per_second=50, answer_tokens=100_000)
    corral = await fleet.corral(a.entry(slots=1), b.entry(slots=1))
    async with corral.stream(), corral.stream():
        assert await corral.model_names("/api/ps") == ["m:latest"]
        reply = await corral.post("/api/generate", {"model": "m", "prompt": "", "keep_alive": "0s"})
    assert reply.json["done_reason"] == "unload"
    assert not a.inference.machine.runners
    assert not b.inference.machine.runners


async def test_paths_are_decoded_and_redirected_as_ollama_does(fleet):
    corral = await fleet.corral(await fleet.backend())
    assert (await corral.get("/api/%76ersion")).status == 200
    for method, path, status, location in [
        ("GET", "/api/tags/", 301, "/api/tags"),
        ("POST", "//api/chat?a=1", 307, "/api/chat?a=1"),
        ("GET", "//example.com/", 404, None),
        ("GET", "/API/tags", 404, None),
        ("GET", "/v1/models/a%2Fb", 404, None),
    ]:
        reply = await corral.request(method, path)
        assert (reply.status, reply.headers.get("Location")) == (status, location)


@pytest.mark.parametrize("allow_cloud", [False, True])
async def test_the_backends_accounts_are_used_only_if_allowed(fleet, allow_cloud):
    a = await fleet.backend()
    a.library.add("stub", remote_host="https://ollama.com", remote_model="big")
    corral = await fleet.corral(a, allow_cloud=allow_cloud)
    for path, body in [
        ("/api/chat", {"model": "big:120b-cloud"}),
        ("/api/chat", {"model": "stub"}),
        ("/api/show", {"model": "big:cloud"}),
        ("/v1/messages", {"model": "m", "tools": [{"type": "web_search_20250305"}]}),
        ("/api/experimental/web_search", {"query": "x"}),
        ("/api/pull", {"model": "big:cloud"}),
        ("/api/create", {"model": "x", "from": "big", "remote_host": "https://ollama.com"}),
    ]:
        a.log.clear()
        reply = await corral.post(path, body)
        assert bool(a.log) == allow_cloud
        assert (reply.status == 403 and b"allow_cloud" in reply.body) != allow_cloud
    for path in ("/api/me", "/api/signout", "/api/push"):
        assert (await corral.post(path, {"model": "m"})).status == 403
    assert (await corral.get("/api/status")).json["cloud"]["disabled"] != allow_cloud


async def test_stop_succeeds_although_a_holder_is_frozen(fleet):
    a, b = await fleet.pair()
    corral = await fleet.corral(a, b, health={"interval": "50ms", "timeout": "500ms"})
    a.freeze()
    assert (await corral.post("/api/generate", {"model": "m", "keep_alive": 0})).status == 200
