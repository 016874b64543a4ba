"""The ASGI application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp

from lwt_server.api.access import Access, guarded
from lwt_server.api.error_handlers import install_handlers
from lwt_server.api.request_log import Observed
from lwt_server.api.routes import chat, completions, playground, responses, status, tokens, trace
from lwt_server.api.routes import sessions as session_routes
from lwt_server.pipeline.pipeline import Pipeline
from lwt_server.schema import replies
from lwt_server.sessions.sessions import Sessions

App = ASGIApp


def create_app(sessions: Sessions, access: Access) -> App:
    errors: dict[int | str, dict[str, Any]] = {
        statuses: {"model": replies.Error, "description": "An error"} for statuses in ("4XX", "5XX")
    }
    api = FastAPI(
        title="lwt-server",
        version=version("lwt-server"),
        responses=errors,
        # Their pages load scripts from other sites.
        docs_url=None,
        redoc_url=None,
    )
    install_handlers(api)
    catalog, pipeline = sessions.catalog, Pipeline(sessions)
    for router in (
        completions.router(pipeline),
        chat.router(pipeline),
        responses.router(pipeline, sessions),
        session_routes.router(catalog, sessions),
        tokens.router(catalog, sessions.engine),
        trace.router(catalog, sessions.engine),
        status.router(catalog, sessions),
        playground.router(),
    ):
        api.include_router(router)
    if access.keys:
        schema = api.openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]

    return Observed(guarded(api, access))
