"""One engine, its sessions and the app on them: a whole server, or one replica of a cluster."""

import asyncio
import contextlib
import ctypes
import platform
from typing import Protocol

from lwt_server.api.access import Access
from lwt_server.api.app import App, create_app
from lwt_server.catalog.catalog import Catalog
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.options import Options
from lwt_server.sessions.sessions import Sessions
from lwt_server.sessions.sweeper import Sweeper
from lwt_server.store import owners, shares
from lwt_server.store.database import Database

_FLUSH_SECONDS = 15
_M_MMAP_THRESHOLD, _MMAP_BYTES = -3, 128 << 10


def fix_malloc_threshold() -> None:
    """glibc raises it as large blocks are freed, and then never gives their like back."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)


class Servable(Protocol):
    app: App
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
        fix_malloc_threshold()
        self.catalog = Catalog.of(options)
        self._engine = EngineClient.of(self.catalog.models.values(), options)
        database = Database(options.data_dir, options.store)
        owners.reconcile(database.dialect, options.keys)
        shares.limit_chains(database.dialect, options.response_disk)
        self._sessions = Sessions(database, self.catalog, self._engine, options.cache_disk)
        self._response_budget = options.response_disk
        self.app = create_app(self._sessions, Access.of(options))
        self._supervisor: asyncio.Task[None] | None = None
        self._background: list[asyncio.Task[None]] = []

    async def start(self) -> str:
        # A store that fails now is tried again by the sweeper, and the rest is served meanwhile.
        with contextlib.suppress(ApiError):
            await self._sessions.models.recall()
        self._supervisor = await self._engine.started()
        with contextlib.suppress(ApiError):
            await self._sessions.models.remember_served()
        chores = self._sessions.saver, Sweeper(self._sessions, self._response_budget)
        self._background = [asyncio.create_task(chore.run()) for chore in chores]
        assert self._engine.loaded
        return self._engine.loaded.summary

    async def watch(self) -> None:
        assert self._supervisor
        await asyncio.shield(self._supervisor)

    async def drain(self) -> None:
        self._engine.is_draining = True

    async def stop(self) -> None:
        self._engine.stop()
        for task in self._background:
            task.cancel()
        # The engine's process still runs, so its snapshots can be stored.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._sessions.saver.flush(), _FLUSH_SECONDS)

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        self._sessions.database.close()
