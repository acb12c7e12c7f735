"""Helpers for the tests that change and copy models."""

import asyncio
import json


def digests(backend):
    return {name: model["digest"] for name, model in backend.library.models.items()}


async def sync(corral, **body):
    """The last line of its progress."""
    return json.loads((await corral.post("/corral/sync", body)).body.splitlines()[-1])


async def empty(fleet):
    (backend := await fleet.backend()).library.models.clear()
    backend.library.blobs.clear()
    return backend


def pause(backend, path):
    """Events: the request has arrived, and it may go on."""
    arrived, gate = asyncio.Event(), asyncio.Event()

    async def wait(_):
        arrived.set()
        await gate.wait()

    backend.answer_with(wait, path)
    return arrived, gate
