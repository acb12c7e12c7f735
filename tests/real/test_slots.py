import pytest


@pytest.mark.parametrize(
    ("parallel", "path", "stream"),
    [
        (1, "/api/chat", True),
        (3, "/api/chat", True),
        (3, "/api/chat", False),
        (3, "/v1/chat/completions", False),
    ],
)
async def test_auto_finds_the_slot_count(own_real, fleet, parallel, path, stream):
    corral = await fleet.corral((await own_real(parallel, smol="smol")).url)
    await corral.post("/api/generate", {"model": "smol"})
    for _ in range(6):
        replies = await corral.chats(8, path=path, model="smol", limit=24, stream=stream)
        assert all(reply.answer.is_complete for reply in replies)
        (model,) = (await corral.status())["backends"][0]["models"]
        assert model["slots"] <= parallel
        if model["slots"] == parallel and (parallel > 1 or model["slots_source"] == "learned"):
            return
    pytest.fail(f"it ended with {model}")
