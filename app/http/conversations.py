"""The routes for stored conversations."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from app.access.callers import Caller
from app.features.conversations.archive import Archive
from app.features.conversations.store import ConversationKey
from app.http.admin import KnownCaller, period
from app.protocol.errors import ApiError
from app.protocol.wire import encode


def conversation_routes(archive: Archive) -> APIRouter:
    router = APIRouter(prefix="/corral/conversations", tags=["Conversations"])

    async def find(conversation_id: str, caller: Caller, client: str | None) -> ConversationKey:
        own = ConversationKey(caller.name or "", conversation_id)
        if client is not None and client != own.owner:
            caller.require_admin()
        if client is not None or not caller.is_admin:
            return ConversationKey(own.owner if client is None else client, conversation_id)
        owners = await archive.store.owners(conversation_id)
        if own.owner in owners or not owners:
            return own
        if len(owners) > 1:
            raise ApiError(409, f"{', '.join(owners)} each have this ID; choose with ?client=")
        return ConversationKey(owners[0], conversation_id)

    @router.get("")
    async def list_conversations(
        caller: KnownCaller,
        client: str | None = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[int | None, Query(ge=1, lt=2**62)] = None,
    ) -> dict[str, Any]:
        """The caller's conversations, or for an admin everyone's, latest first.

        For the following page, pass the reply's `next` as `before`.
        """
        return await archive.page(_whose(caller, client), before, limit)

    @router.post("/prune")
    async def prune(
        caller: KnownCaller, older_than: str, client: str | None = None
    ) -> dict[str, int]:
        """Delete those that the caller can list and that have been idle for a time, such as 7d."""
        owner = _whose(caller, client)
        return {"deleted": await archive.prune(owner, period("older_than", older_than))}

    @router.get("/{id:path}")
    async def show(id: str, caller: KnownCaller, client: str | None = None) -> Response:
        """One conversation, with its messages as `/api/chat` would take them."""
        if (shown := await archive.show(await find(id, caller, client))) is None:
            raise ApiError(404, "no such conversation")
        return Response(encode(shown), media_type="application/json")

    @router.delete("/{id:path}")
    async def delete(id: str, caller: KnownCaller, client: str | None = None) -> dict[str, int]:
        """Delete one conversation."""
        if not await archive.delete(await find(id, caller, client)):
            raise ApiError(404, "no such conversation")
        return {"deleted": 1}

    return router


def _whose(caller: Caller, client: str | None) -> str | None:
    """With no clients an ID is its conversation's only secret, so listing is for admins."""
    if caller.name is None or client not in (None, caller.name):
        caller.require_admin()
    return client if caller.is_admin else caller.name
