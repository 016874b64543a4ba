"""Copies an SQLite store as it is at one moment, while servers go on writing to it."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from lwt_server.errors import StartError


def back_up(store: Path, target: Path) -> None:
    """`target` appears only once it is whole, and only its owner can read it."""
    try:
        if os.path.lexists(target):
            raise FileExistsError
        with tempfile.TemporaryDirectory(prefix=".lwt-backup-", dir=target.parent) as folder:
            (partial := Path(folder, "copy")).touch(0o600)
            _copy(store, partial)
            # Claimed first, since a rename would replace a file that has appeared meanwhile.
            target.touch(0o600, exist_ok=False)
            partial.replace(target)
        _sync(target.parent)
    except FileExistsError:
        raise StartError(f"{target} exists. Give the name of a new file.") from None
    except (OSError, sqlite3.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StartError(f"Cannot back up {store} to {target}: {cause}.") from None


def _copy(store: Path, target: Path) -> None:
    with (
        # Read-only, so that closing it never checkpoints the store.
        closing(sqlite3.connect(f"{store.absolute().as_uri()}?mode=ro", uri=True)) as source,
        closing(sqlite3.connect(target)) as copy,
    ):
        # In one step, which reads one snapshot. A write between steps would restart it.
        source.backup(copy)
        # One file, which can be read where nothing may be written. A server turns WAL on again.
        copy.execute("PRAGMA journal_mode = DELETE")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
