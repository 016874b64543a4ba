"""One engine, its sessions and the app on them: a whole server, or one replica of a cluster."""

import asyncio
from typing import Protocol

from starlette.types import ASGIApp

from lwt_server.api.access import Access
from lwt_server.api.app import create_app
from lwt_server.catalog.catalog import Catalog
from lwt_server.engine_link.client import EngineClient
from lwt_server.options import Options
from lwt_server.sessions.sessions import Sessions
from lwt_server.store.database import Database


class Servable(Protocol):
    app: ASGIApp
    catalog: Catalog

    async def start(self) -> str:
        """Returns when it is ready, with what it runs on."""

    async def watch(self) -> None:
        """Raises once it cannot go on."""

    async def drain(self) -> None:
        """Refuse new generations."""

    async def stop(self) -> None:
        """End open requests with an error, and store what can be."""

    async def close(self) -> None:
        """After the last request."""


class Service:
    def __init__(self, options: Options) -> None:
        self.catalog = Catalog(options.models or [], options.data_dir)
        self._engine = EngineClient.of(self.catalog.models.values(), options)
        database = Database(options.data_dir, options.store)
        budgets = options.cache_disk, options.response_disk
        self._sessions = Sessions(database, self.catalog, self._engine, *budgets)
        self.app = create_app(self.catalog, self._sessions, Access.of(options))
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> str:
        self._sessions.start()
        self._supervisor = await self._engine.started()
        assert self._engine.loaded
        return self._engine.loaded.summary

    async def watch(self) -> None:
        assert self._supervisor
        await asyncio.shield(self._supervisor)

    async def drain(self) -> None:
        self._engine.is_draining = True

    async def stop(self) -> None:
        self._engine.stop()
        await self._sessions.stop()

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        self._sessions.database.close()
