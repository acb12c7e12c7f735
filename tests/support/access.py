from types import SimpleNamespace

from app.access.callers import identify
from app.access.keys import Admittance

NO_STORED_KEYS = SimpleNamespace(
    admittance=lambda settings: Admittance.CLIENTS if settings.clients else Admittance.ANYONE,
    find=lambda key_hash: None,
)


def identified(peer, headers, settings):
    return identify(peer, headers, settings, NO_STORED_KEYS)


async def add_key(corral, name="ada", **fields):
    """The headers that carry it."""
    reply = await corral.post("/corral/keys", {"name": name, **fields})
    return {"Authorization": f"Bearer {reply.json['key']}"}
