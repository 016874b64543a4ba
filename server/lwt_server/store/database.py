"""Opens the store, and runs its transactions off the event loop."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, func, inspect, select
from sqlalchemy.exc import DBAPIError

from lwt_server.errors import ApiError, StartError
from lwt_server.store.dialect import READERS, Dialect, Mode
from lwt_server.store.sqlite import SQLite
from lwt_server.store.tables import FORMAT_VERSION, metadata, store_format

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Query = Callable[Concatenate[Connection, Arguments], Result]

_MAX_TRIES = 4


class Database:
    def __init__(self, data_dir: Path, url: str | None = None) -> None:
        self.dialect = _postgresql(url) if url else SQLite(data_dir)
        self._readers = ThreadPoolExecutor(READERS)
        self._writers = ThreadPoolExecutor(self.dialect.writers)
        try:
            self._prepare()
        except DBAPIError as error:
            cause = self.dialect.cause(error)
            raise StartError(f"Cannot open the session store {self.dialect}: {cause}") from None

    async def read(
        self, query: Query[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return await self._run("read", lambda c: query(c, *args, **kwargs))

    async def write(
        self, query: Query[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Others may write meanwhile, and `query` may be run again."""
        return await self._run("write", lambda c: query(c, *args, **kwargs))

    async def write_alone(
        self, query: Query[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """For deleting turns, which a fork could be about to need."""
        return await self._run("alone", lambda c: query(c, *args, **kwargs))

    async def scrub(self) -> bool:
        return await asyncio.wrap_future(self._writers.submit(self.dialect.scrub))

    def close(self) -> None:
        # Where a server can leave a call unanswered, a thread may never return.
        for threads in self._readers, self._writers:
            threads.shutdown(wait=self.dialect.patience is None)
        self.dialect.engine.dispose()

    def _prepare(self) -> None:
        with self.dialect.transaction("read") as connection:
            version = _version(connection)
        if version and version > FORMAT_VERSION:
            self.close()
            raise StartError(
                f"{self.dialect} has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lwt-server, or use another --data-dir or --store."
            )
        self.dialect.prepare(is_new=version is None)
        with self.dialect.transaction("alone") as connection:
            if _version(connection) is None:
                # Another program's table of the same name is an error, and is left alone.
                metadata.create_all(connection, checkfirst=False)
                connection.execute(store_format.insert().values(version=FORMAT_VERSION))

    async def _run(self, mode: Mode, query: Callable[[Connection], Result]) -> Result:
        is_committing = has_lapsed = False

        def transaction(tries_left: int = _MAX_TRIES) -> Result:
            nonlocal is_committing
            try:
                with self.dialect.transaction(mode) as connection:
                    result = query(connection)
                    is_committing = mode != "read"
                    if has_lapsed:
                        raise TimeoutError
                return result
            except DBAPIError as error:
                is_committing &= error.connection_invalidated
                if tries_left > 1 and self.dialect.is_collision(error):
                    return transaction(tries_left - 1)
                raise

        threads = self._readers if mode == "read" else self._writers
        try:
            async with asyncio.timeout(self.dialect.patience):
                return await asyncio.wrap_future(threads.submit(transaction))
        except TimeoutError:
            has_lapsed, cause = True, "it does not answer"
            logger.error("The session store failed: %s", cause)
        except DBAPIError as error:
            logger.error("The session store failed: %s", self.dialect.cause(error))
            cause = self.dialect.public_cause(error)
        outcome = "the change may have been made" if is_committing else "nothing was changed"
        message = f"The session store failed, and {outcome}: {cause}."
        raise ApiError(503, message, code="store_unavailable")


def _postgresql(url: str) -> Dialect:
    if not url.startswith(("postgresql://", "postgres://")):
        raise StartError("--store takes a postgresql:// URL. SQLite's place is set by --data-dir.")
    try:
        from lwt_server.store.postgresql import PostgreSQL
    except ImportError as error:
        raise StartError.needs_cluster_extra("--store", error) from None
    return PostgreSQL(url)


def _version(connection: Connection) -> int | None:
    if not inspect(connection).has_table(store_format.name):
        return None
    version: int | None = connection.scalar(select(func.max(store_format.c.version)))
    return version
