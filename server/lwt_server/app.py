"""The ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI

from lwt_server.catalog import Catalog
from lwt_server.engine_client import EngineClient
from lwt_server.errors import install_handlers
from lwt_server.routes import completions, status


def create_app(catalog: Catalog, engine: EngineClient) -> FastAPI:
    app = FastAPI(
        title="lwt-server",
        version=version("lwt-server"),
        # Their pages load scripts from other sites.
        docs_url=None,
        redoc_url=None,
    )
    install_handlers(app)
    app.include_router(status.router(catalog, engine))
    app.include_router(completions.router(catalog, engine))
    return app
