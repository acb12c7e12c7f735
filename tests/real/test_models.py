"""The real CLI changes the models of two real servers through Corral."""

import re

import pytest
from aiohttp import web

from simulator.real import LIBRARY, model_store
from tests.support.real import ollama_cli, ollama_with_models


@pytest.fixture
async def registry(fleet):
    """The `host:port` of a registry that has one model, under every name."""
    store = model_store(ollama_with_models())
    server = await fleet.backend()

    async def serve(request):
        kind, name = request.path.split("/")[-2:]
        if kind == "manifests":
            return web.FileResponse(store / LIBRARY / "mini-embed" / "latest")
        if kind == "blobs" and request.method == "GET":  # Ollama insists on being sent elsewhere
            location = server.url.replace("127.0.0.1", "localhost") + f"/files/{name}"
            return web.Response(status=307, headers={"Location": location})
        return web.FileResponse(store / "blobs" / name.replace(":", "-"))

    server.intercept = serve
    return server.url.removeprefix("http://")


def contents(server):
    """Not the models' own digests, since a manifest can name its server's folder."""
    return {
        path.relative_to(server.models): re.findall(r"sha256:\w+", path.read_text())
        for path in (server.models / "manifests").rglob("latest")
    }


async def test_pull_create_copy_and_remove(own_real, fleet, registry, tmp_path):
    a, b = await own_real(), await own_real()
    corral = await fleet.corral({"name": "a", "url": a.url}, {"name": "b", "url": b.url})

    async def change(*arguments):
        done = await ollama_cli(corral.url, *arguments)
        assert done.returncode == 0, done.stderr
        assert contents(a) == contents(b)
        assert await corral.model_names() == await fleet.client(a.url).model_names()
        return {name.removesuffix(":latest") for name in await corral.model_names()}

    pulled = f"{registry}/lab/mini"
    assert await change("pull", "--insecure", pulled) == {pulled}
    assert (await corral.post("/api/embed", {"model": pulled, "input": "at once"})).status == 200
    assert await change("cp", pulled, "copy") == {pulled, "copy"}

    (tmp_path / "Derived").write_text("FROM copy\nPARAMETER num_thread 2\n")
    assert "derived" in await change("create", "derived", "-f", "Derived")
    blobs = (model_store(ollama_with_models()) / "blobs").iterdir()
    (tmp_path / "smol.gguf").write_bytes(max(blobs, key=lambda p: p.stat().st_size).read_bytes())
    (tmp_path / "Uploaded").write_text("FROM ./smol.gguf\n")
    for _ in ("new blob", "blob that both have"):
        assert "uploaded" in await change("create", "uploaded", "-f", "Uploaded")
    assert (await corral.chat(model="uploaded", limit=2)).answer.is_complete
    assert await change("rm", "copy", "uploaded") == {pulled, "derived"}

    # A file where b needs a folder makes it fail, as a full disk would.
    (b.models / "manifests" / registry / "lab" / "second").touch()
    failed = await ollama_cli(corral.url, "pull", "--insecure", f"{registry}/lab/second")
    assert failed.returncode == 1
    assert "failed on b (done on a)" in failed.stderr
