"""A store in one file, which processes on one machine may share."""

import contextlib
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, create_engine, event

from lwt_server.errors import StartError
from lwt_server.store.dialect import Dialect, DiskFullError, LockTimeoutError, Mode

FILE_NAME = "sessions.sqlite3"
LOCK_NAME = f"{FILE_NAME}.lock"

# Overwriting what is deleted takes as much room in the write-ahead log.
_MAX_RESERVE_BYTES = 128 << 20
_SMALL_WRITE_BYTES = 1 << 20
_LOCK_SECONDS, _SCRUB_SECONDS, _POLL_SECONDS = 30, 0.05, 0.001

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
            connect_args={"isolation_level": None, "timeout": _LOCK_SECONDS},
        )
        event.listen(self.engine, "connect", _configure)
        # SQLite before 3.51.3 can corrupt a file that one connection writes to as another
        # checkpoints it: sqlite.org/wal.html, "The WAL-Reset Bug". Each commit may checkpoint.
        self._lock = FileLock(path.with_name(LOCK_NAME), mode=0o600)

    def __str__(self) -> str:
        return str(self._path)

    @contextlib.contextmanager
    def transaction(self, mode: Mode) -> Iterator[Connection]:
        """A writer locks at once: one that began as a reader could not wait for another process."""
        if mode == "read":
            with self.engine.begin() as connection:
                connection.exec_driver_sql("BEGIN")
                yield connection
            return
        with self._locked(_LOCK_SECONDS), self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            size = _size(connection)
            yield connection
            # What it adds is written twice: to the write-ahead log, and then to the file.
            if mode == "write" and 2 * max(0, _size(connection) - size) > self._spare_bytes():
                raise DiskFullError

    @contextlib.contextmanager
    def preparing(self, is_new: bool) -> Iterator[None]:
        # Large pages suit snapshots, and vacuuming gives deleted ones' space back.
        layout = ["page_size = 16384", "auto_vacuum = FULL"] if is_new else []
        # Another process's migration takes as long as the store is large.
        with self._locked(seconds=-1):
            with self.engine.connect() as connection:
                for pragma in *layout, "journal_mode = WAL":
                    connection.exec_driver_sql(f"PRAGMA {pragma}").close()
            yield
            self.scrub()

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    @property
    def is_full(self) -> bool:
        return self._spare_bytes() < _SMALL_WRITE_BYTES

    def scrub(self) -> bool:
        """Empties the write-ahead log. It waits only briefly, since all writes wait meanwhile."""
        with (
            contextlib.suppress(sqlite3.Error, LockTimeoutError, OSError),
            self._locked(_SCRUB_SECONDS),
            contextlib.closing(sqlite3.connect(self._path, _SCRUB_SECONDS)) as connection,
        ):
            is_busy, *_ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            return not is_busy
        return False

    def _locked(self, seconds: float) -> contextlib.AbstractContextManager[object]:
        try:
            return self._lock.acquire(seconds, _POLL_SECONDS)
        except Timeout:
            raise LockTimeoutError from None

    def _spare_bytes(self) -> int:
        """Beyond the reserve. The write-ahead log's room is used again, and so counts as free."""
        disk, reusable = shutil.disk_usage(self._path.parent), 0
        with contextlib.suppress(FileNotFoundError):
            reusable = self._path.with_name(f"{FILE_NAME}-wal").stat().st_size
        return disk.free + reusable - min(_MAX_RESERVE_BYTES, disk.total // 3)


def _size(connection: Connection) -> int:
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    return int(connection.exec_driver_sql(query).scalar_one())


def _configure(connection: Any, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
