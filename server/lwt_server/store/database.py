"""Opens the store, and runs its transactions off the event loop."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, func, inspect, select
from sqlalchemy.exc import DBAPIError

from lwt_server.errors import ApiError, StartError
from lwt_server.store import migrations
from lwt_server.store.dialect import READERS, Dialect, DiskFullError, LockTimeoutError, Mode
from lwt_server.store.sqlite import SQLite
from lwt_server.store.tables import FORMAT_VERSION, store_format

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Query = Callable[Concatenate[Connection, Arguments], Result]

_MAX_TRIES = 4
# With no write to show otherwise, one that failed is reported for this long.
_FAILING_SECONDS = 60


@dataclass
class _Attempt:
    """What a transaction's thread and the task that waits for it know of each other."""

    tries: int = 0
    is_committing: bool = False
    has_lapsed: bool = False


class Database:
    def __init__(self, data_dir: Path, url: str | None = None) -> None:
        self.dialect = open_dialect(data_dir, url)
        self._readers = ThreadPoolExecutor(READERS)
        self._writers = ThreadPoolExecutor(self.dialect.writers)
        self._write_failed_at = -math.inf
        try:
            self._prepare()
        except StartError:
            self.close()
            raise
        except (DBAPIError, OSError) as error:
            self.close()
            cause = self.dialect.cause(error) if isinstance(error, DBAPIError) else error
            raise StartError(f"Cannot open the session store {self.dialect}: {cause}") from None

    @property
    def is_failing(self) -> bool:
        return time.monotonic() < self._write_failed_at + _FAILING_SECONDS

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
        """For deleting: a fork could be about to need a turn. It may use the disk's reserve."""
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
            is_new = self._readable_version(connection) is None
        with self.dialect.preparing(is_new), self.dialect.transaction("alone") as connection:
            # Another server may have got here first.
            migrations.bring_up_to_date(connection, self._readable_version(connection))

    def _readable_version(self, connection: Connection) -> int | None:
        version = stored_version(connection)
        if version and version > FORMAT_VERSION:
            raise StartError(
                f"{self.dialect} has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade lwt-server, or use another --data-dir or --store."
            )
        return version

    async def _run(self, mode: Mode, query: Callable[[Connection], Result]) -> Result:
        threads, attempt = self._readers if mode == "read" else self._writers, _Attempt()
        try:
            async with asyncio.timeout(self.dialect.patience):
                result = await asyncio.wrap_future(
                    threads.submit(self._transact, mode, query, attempt)
                )
        except DiskFullError:
            message = "The session store's disk is full, and nothing was changed. Delete something."
            raise ApiError(503, message, code="store_unavailable") from None
        except (TimeoutError, LockTimeoutError):
            attempt.has_lapsed, cause = True, "it does not answer"
            logger.error("The session store failed: %s", cause)
        except DBAPIError as error:
            logger.error("The session store failed: %s", self.dialect.cause(error))
            cause = self.dialect.public_cause(error)
        except OSError as error:
            logger.error("The session store failed: %s", error)
            cause = "the server's log has the cause"
        else:
            if mode == "write":
                self._write_failed_at = -math.inf
            return result
        if mode != "read":
            self._write_failed_at = time.monotonic()
        outcome = (
            "the change may have been made" if attempt.is_committing else "nothing was changed"
        )
        message = f"The session store failed, and {outcome}: {cause}."
        raise ApiError(503, message, code="store_unavailable")

    def _transact(
        self, mode: Mode, query: Callable[[Connection], Result], attempt: _Attempt
    ) -> Result:
        while True:
            attempt.tries += 1
            try:
                with self.dialect.transaction(mode) as connection:
                    result = query(connection)
                    attempt.is_committing = mode != "read"
                    if attempt.has_lapsed:
                        raise TimeoutError
                return result
            except DBAPIError as error:
                attempt.is_committing &= error.connection_invalidated
                if attempt.tries == _MAX_TRIES or not self.dialect.is_collision(error):
                    raise


def open_dialect(data_dir: Path, url: str | None) -> Dialect:
    if not url:
        return SQLite(data_dir)
    if not url.startswith(("postgresql://", "postgres://")):
        raise StartError("--store takes a postgresql:// URL. SQLite's place is set by --data-dir.")
    try:
        from lwt_server.store.postgresql import PostgreSQL
    except ImportError as error:
        raise StartError.needs_cluster_extra("--store", error) from None
    return PostgreSQL(url)


def stored_version(connection: Connection) -> int | None:
    if not inspect(connection).has_table(store_format.name):
        return None
    version: int | None = connection.scalar(select(func.max(store_format.c.version)))
    return version
