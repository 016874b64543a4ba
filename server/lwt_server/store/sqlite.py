"""A store in one file, which processes on one machine may share."""

import contextlib
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event

from lwt_server.errors import StartError
from lwt_server.store.dialect import Dialect, Mode

FILE_NAME = "sessions.sqlite3"

_PRAGMAS = (
    "foreign_keys = ON",
    # A commit is on the disk when it returns.
    "synchronous = FULL",
    "wal_autocheckpoint = 256",
    # Deleted text is overwritten.
    "secure_delete = ON",
    # Or a large query could leave text in the system's temporary folder.
    "temp_store = MEMORY",
)


class SQLite(Dialect):
    def __init__(self, data_dir: Path) -> None:
        self._path = path = data_dir.expanduser() / FILE_NAME
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise StartError(f"Cannot open the session store {path}: {error}") from error
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            hide_parameters=True,
            connect_args={"isolation_level": None, "timeout": 30},
        )
        event.listen(self.engine, "connect", _configure)

    def __str__(self) -> str:
        return str(self._path)

    @contextlib.contextmanager
    def transaction(self, mode: Mode) -> Iterator[Connection]:
        """A writer locks at once: one that began as a reader could not wait for another process."""
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
            yield connection

    def prepare(self, is_new: bool) -> None:
        # Large pages suit snapshots, and vacuuming gives deleted ones' space back.
        layout = ["page_size = 16384", "auto_vacuum = FULL"] if is_new else []
        with self.engine.connect() as connection:
            for pragma in *layout, "journal_mode = WAL":
                connection.exec_driver_sql(f"PRAGMA {pragma}").close()

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    def scrub(self) -> bool:
        """Empties the write-ahead log. It waits only briefly, since all writes wait meanwhile."""
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(self._path, 0.05)) as connection,
        ):
            is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            return not is_busy
        return False


def _configure(connection: Any, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
