"""Uses a store outside of requests. For `lwt store`, none is made and none is migrated."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from lwt_server.errors import StartError
from lwt_server.store.database import open_dialect, stored_version
from lwt_server.store.dialect import Dialect, LockTimeoutError
from lwt_server.store.sqlite import FILE_NAME
from lwt_server.store.tables import FORMAT_VERSION


def existing_file(data_dir: Path) -> Path:
    path = data_dir.expanduser() / FILE_NAME
    try:
        path.stat()
    except OSError as error:
        message = f"Cannot open {path}: {error.strerror}. Is that the server's --data-dir?"
        raise StartError(message) from None
    return path


@contextlib.contextmanager
def existing_store(data_dir: Path, url: str | None, to_change: bool = False) -> Iterator[Dialect]:
    if not url:
        existing_file(data_dir)
    dialect = open_dialect(data_dir, url)
    try:
        with explaining_failures(dialect):
            _check_version(dialect, to_change)
            yield dialect
    finally:
        dialect.engine.dispose()


@contextlib.contextmanager
def explaining_failures(dialect: Dialect) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise StartError(f"The session store {dialect} failed: {dialect.cause(error)}") from None
    except (LockTimeoutError, OSError) as error:
        cause = str(error) or "another process does not let go of it"
        raise StartError(f"The session store {dialect} failed: {cause}") from None


def _check_version(dialect: Dialect, to_change: bool) -> None:
    with dialect.transaction("read") as connection:
        version = stored_version(connection)
    if version is None:
        raise StartError(f"The session store {dialect} has not been made by any server yet.")
    if version > FORMAT_VERSION:
        raise StartError(f"The session store {dialect} is of a later release. Use that one.")
    # A server of the earlier release may still be running on it.
    if to_change and version < FORMAT_VERSION:
        raise StartError(
            f"The session store {dialect} is of an earlier release. Start `lwt serve` on it once, "
            "which migrates it."
        )
