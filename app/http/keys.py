"""The routes for stored keys."""

import time
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import ValidationError

from app.access.keys import Admittance, Keyring, StoredKey, new_key
from app.http.admin import read_json, require_admin
from app.http.reports import json_report
from app.protocol.errors import ApiError
from app.settings import Settings, SettingsRef
from app.settings.fields import hash_key
from app.settings.hints import advice
from app.settings.schema import ClientSettings
from app.settings.units import parse_duration
from app.telemetry.logs import log

_LONGEST = 100 * 365 * 86400
_FIRST_KEY = "Callers now need a key. This machine can still administer Corral without one."
_RESERVED_NAMES = {
    "anonymous": "stands for callers with no key",
    ".": "cannot be put in a URL",
    "..": "cannot be put in a URL",
}


def key_routes(keyring: Keyring, settings: SettingsRef) -> APIRouter:
    router = APIRouter(prefix="/corral/keys", tags=["Keys"], dependencies=[Depends(require_admin)])

    @router.post("")
    async def add_key(request: Request) -> dict[str, str]:
        """Make a key, which is shown only this once. Admins only.

        The body has a `name`, perhaps `expires`, such as 90d, and any of a client's settings.
        """
        fields, secret = await read_json(request), new_key()
        expires = _expiry(fields.pop("expires", None))
        client = _client(fields, hash_key(secret), settings.current)
        if why := _RESERVED_NAMES.get(client.name):
            raise ApiError(400, f"name: {client.name!r} {why}; choose another")
        if any(each.name == client.name for each in settings.current.clients):
            raise ApiError(409, f"the settings have a client named {client.name!r} already")
        is_first = keyring.admittance(settings.current) is Admittance.ANYONE
        await keyring.add(client, expires)
        log.info("key %a was added%s", client.name, "; callers now need a key" * is_first)
        return {"name": client.name, "key": secret} | ({"warning": _FIRST_KEY} if is_first else {})

    @router.get("")
    async def list_keys() -> Response:
        """Names, limits, expiry and last use. Admins only."""
        return await json_report("keys", await keyring.describe())

    @router.patch("/{name:path}")
    async def change_key(name: str, request: Request) -> dict[str, Any]:
        """Change a key's limits or expiry, and keep the key. Admins only.

        The body is as for a new key. What it leaves out stays, and null restores the default.
        """
        changes = await read_json(request)
        if changes.pop("name", name) != name:
            raise ApiError(400, "a key cannot be renamed, since its usage goes by its name")

        def edit(key: StoredKey) -> StoredKey:
            expires = _expiry(changes.pop("expires")) if "expires" in changes else key.expires
            old = key.client.model_dump(exclude_defaults=True, exclude={"key_sha256"})
            if isinstance(per_user := changes.get("per_user"), dict):
                changes["per_user"] = old.get("per_user", {}) | per_user
            client = _client(
                old | changes,
                key.client.key_sha256,
                settings.current if "owns" in changes else None,
            )
            return StoredKey(client, key.created, expires)

        await keyring.change(name, edit)
        log.info("key %a was changed", name)
        return next(await keyring.describe(name), {})

    @router.delete("/{name:path}")
    async def revoke_key(name: str) -> dict[str, str]:
        """Revoke a key at once. Admins only."""
        await keyring.revoke(name)
        log.info("key %a was revoked", name)
        return {"revoked": name}

    return router


def _expiry(lifetime: object) -> float | None:
    try:
        return None if lifetime is None else time.time() + min(parse_duration(lifetime), _LONGEST)
    except ValueError as error:
        raise ApiError(400, f"expires: {error}") from None


def _client(
    fields: dict[str, Any], key_hash: str | None, settings: Settings | None
) -> ClientSettings:
    """With `settings`, the backends that it owns must be among theirs."""
    for name in ("key", "key_sha256", "networks"):
        if fields.get(name) is not None:
            raise ApiError(400, f"{name} can be set only in the settings file")
    if "${" in str(fields.get("user_jwt_secret")):
        raise ApiError(400, "user_jwt_secret: give the secret itself, and not a variable's name")
    try:
        client = ClientSettings.model_validate(fields | {"key_sha256": key_hash})
        if settings:
            client.check_owned(settings.backends)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place = ".".join(map(str, error["loc"])) or "the key"
        error["loc"] = ("clients", *error["loc"])
        raise ApiError(400, f"{place}: {advice(error)}") from None
    except ValueError as error:
        raise ApiError(400, f"owns: {error}") from None
    return client
