"""The routes for stored keys."""

from typing import Any

from fastapi import APIRouter, Depends, Request
from pydantic import ValidationError

from app.access.keys import Keyring, new_key
from app.api.admin import read_json, require_admin
from app.errors import ApiError
from app.settings import SettingsRef
from app.settings.hints import advice
from app.settings.schema import ClientSettings
from app.settings.units import parse_duration
from app.telemetry.logs import log

_LONGEST = 100 * 365 * 86400
_FIRST_KEY = "Callers now need a key. This machine can still administer Corral without one."


def key_routes(keyring: Keyring, settings: SettingsRef) -> APIRouter:
    router = APIRouter(prefix="/corral/keys", tags=["Keys"], dependencies=[Depends(require_admin)])

    @router.post("")
    async def add_key(request: Request) -> dict[str, str]:
        """Make a key, which is shown only this once. Admins only.

        The body has a `name`, perhaps `expires`, such as 90d, and any of a client's settings.
        """
        fields, secret = await read_json(request), new_key()
        lifetime = _lifetime(fields.pop("expires", None))
        client = _client(fields, secret)
        if any(each.name == client.name for each in settings.current.clients):
            raise ApiError(409, f"the settings have a client named {client.name!r} already")
        is_first = not keyring.is_in_use and not settings.current.clients
        await keyring.add(secret, client, lifetime)
        log.info("key %a was added%s", client.name, "; callers now need a key" * is_first)
        return {"name": client.name, "key": secret} | ({"warning": _FIRST_KEY} if is_first else {})

    @router.get("")
    async def list_keys() -> dict[str, Any]:
        """Names, limits, expiry and last use. Admins only."""
        return {"keys": await keyring.describe()}

    @router.delete("/{name:path}")
    async def revoke_key(name: str) -> dict[str, str]:
        """Revoke a key at once. Admins only."""
        await keyring.revoke(name)
        log.info("key %a was revoked", name)
        return {"revoked": name}

    return router


def _lifetime(expires: object) -> float | None:
    try:
        return None if expires is None else min(parse_duration(expires), _LONGEST)
    except ValueError as error:
        raise ApiError(400, f"expires: {error}") from None


def _client(fields: dict[str, Any], secret: str) -> ClientSettings:
    for name in fields.keys() & {"key", "key_sha256", "networks"}:
        raise ApiError(400, f"{name} can be set only in the settings file")
    try:
        return ClientSettings.model_validate(fields | {"key": secret})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place = ".".join(map(str, error["loc"])) or "the key"
        error["loc"] = ("clients", *error["loc"])
        raise ApiError(400, f"{place}: {advice(error)}") from None
