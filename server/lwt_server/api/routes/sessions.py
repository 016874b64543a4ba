"""`/v1/sessions`. Turns are completions."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from lwt_server.api.choices import page
from lwt_server.api.events import Json
from lwt_server.api.routing import StrictRoute, read_body, transfer_of
from lwt_server.api.transport import Owner, affinity_in
from lwt_server.catalog.catalog import Catalog
from lwt_server.offload import offload
from lwt_server.schema import replies
from lwt_server.schema.sessions import ForkBody, SessionBody, SessionId
from lwt_server.sessions import export_format, transfer
from lwt_server.sessions.sessions import Sessions
from lwt_server.store import log
from lwt_server.store.records import Session

_FILE = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


def router(catalog: Catalog, sessions: Sessions) -> APIRouter:
    routes = APIRouter(prefix="/v1/sessions", route_class=StrictRoute)

    @routes.post("", response_model=replies.Session)
    async def create_session(owner: Owner, body: SessionBody | None = None) -> Json:
        body = body or SessionBody()
        model = catalog.find(body.model)
        return _describe(await sessions.create(owner, body.id, model, body.cache_salt))

    @routes.get("", response_model=replies.SessionPage)
    async def list_sessions(
        owner: Owner,
        limit: Annotated[int, Query(ge=1, le=1000)] = 20,
        after: str | None = None,
        order: Literal["asc", "desc"] = "desc",
    ) -> Json:
        found = await sessions.database.read(log.page, owner, after, order == "desc", limit + 1)
        return page([_describe(session) for session in found], limit)

    @routes.get("/{session_id}", response_model=replies.Session)
    async def get_session(owner: Owner, session_id: str) -> Json:
        return _describe(await sessions.database.read(log.find, owner, session_id))

    @routes.get("/{session_id}/text", response_model=replies.SessionText)
    async def get_session_text(
        owner: Owner, session_id: str, last: Annotated[int, Query(ge=1, le=65536)] = 2048
    ) -> Json:
        text, skipped = await sessions.text(owner, session_id, last)
        return {"object": "session.text", "text": text, "skipped_tokens": skipped}

    @routes.delete("/{session_id}", response_model=replies.Deleted)
    async def delete_session(owner: Owner, session_id: str) -> Json:
        await sessions.delete(owner, session_id)
        return {"id": session_id, "object": "session", "deleted": True}

    @routes.post("/{session_id}/fork", response_model=replies.Session)
    async def fork_session(
        owner: Owner, request: Request, session_id: str, body: ForkBody | None = None
    ) -> Json:
        fork_id, is_replica = body.id if body else None, bool(affinity_in(request))
        return _describe(await sessions.fork(owner, session_id, fork_id, may_move=is_replica))

    @routes.get("/{session_id}/export", response_class=Response, responses={200: _FILE})
    async def export_session(
        owner: Owner, request: Request, session_id: str, state: bool = True
    ) -> Response:
        # Before it is built, or many at once would all be in memory.
        session = await sessions.database.read(log.find, owner, session_id)
        configs = [model.config for model in catalog.models.values()] if state else []
        transfer_of(request).hold(export_format.tensor_bytes(configs, session.length))
        export = await transfer.export_session(sessions, owner, session_id, with_state=state)
        data = await offload(export.encode, export.size)
        # Only an id that passed `SessionId` gets this far, so it is safe in a header.
        name = {"Content-Disposition": f'attachment; filename="{session_id}.safetensors"'}
        return Response(data, media_type="application/octet-stream", headers=name)

    @routes.post("/import", response_model=replies.Session, openapi_extra={"requestBody": _FILE})
    async def import_session(
        owner: Owner, request: Request, id: SessionId | None = None, model: str | None = None
    ) -> Json:
        max_bytes = export_format.max_bytes(served.config for served in catalog.models.values())
        data = await read_body(request, max_bytes)
        export = await offload(lambda: export_format.Export.decode(data), len(data))
        return _describe(await transfer.import_session(sessions, owner, id, model, export))

    return routes


def _describe(session: Session) -> Json:
    return {
        "id": session.id,
        "object": "session",
        "model": session.model,
        "created_at": session.created_at,
        "updated_at": session.updated_at,
        "turns": session.turn,
        "tokens": session.length,
    }
