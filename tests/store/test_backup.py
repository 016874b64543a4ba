"""`lwt store` on SQLite's file: backups, and stores that it must leave as they are."""

import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from lwt_engine.shared import chain
from lwt_server.store.sqlite import FILE_NAME
from tests.helpers.support import eventually
from tests.store.test_owners import Store, lwt_store

RELEASED = Path(__file__).parents[1] / "fixtures" / "version-1" / FILE_NAME


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "what? #1", None)
    with closing(store.database):
        yield store


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return list(connection.iterdump())


def test_a_backup_taken_during_writes_is_whole_and_private(store, tmp_path):
    written, enough = [], threading.Event()

    def write():
        while not enough.is_set():
            number = len(written)
            store.add("ann", f"{number:03}", [number], state=bytes(50_000))
            written.append(number)

    (restored := tmp_path / "restored").mkdir()
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            eventually(lambda: len(written) >= 3 or writing.done())
            committed = list(written)
            assert store.run("backup", restored / FILE_NAME).exit_code == 0
        finally:
            enough.set()
        writing.result()
    assert [(p.name, p.stat().st_mode & 0o777) for p in restored.iterdir()] == [(FILE_NAME, 0o600)]
    assert dump(restored / FILE_NAME)
    with closing((copy := Store(restored, None)).database):
        logs = list(copy.logs("ann").values())
    assert logs[: len(committed)] == [[number] for number in committed]


def test_a_backup_replaces_nothing_and_a_failed_one_leaves_nothing(store, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "file").write_text("mine")
    (folder / "link").symlink_to(folder / "absent")
    for name, cause in ("file", "exists"), ("link", "exists"), ("no/folder", "No such file"):
        assert cause in store.run("backup", folder / name).output
    (tmp_path / FILE_NAME).write_text("Not a database. " * 100)
    assert "not a database" in lwt_store("backup", folder / "new", "--data-dir", tmp_path).output
    assert "pg_dump" in lwt_store("backup", folder / "new", "--store", "postgresql://").output
    assert sorted(path.name for path in folder.iterdir()) == ["file", "link"]
    assert (folder / "file").read_text() == "mine"


def test_a_released_store_is_listed_and_backed_up_but_not_migrated(tmp_path):
    path, folder = Path(shutil.copy(RELEASED, tmp_path)), ("--data-dir", tmp_path)
    assert "\nkeyless " in lwt_store("owners", *folder).stdout
    assert lwt_store("backup", tmp_path / "copy", *folder).exit_code == 0
    for change in ["transfer", "keyless", "ann"], ["delete", "keyless", "--yes"]:
        assert "earlier release" in lwt_store(*change, *folder).output
    assert path.read_bytes() == RELEASED.read_bytes()
    assert dump(tmp_path / "copy") == dump(path)


def test_no_store_is_made_where_there_is_none(tmp_path):
    for command in ["owners"], ["backup", tmp_path / "copy"], ["delete", "ann"]:
        assert "--data-dir?" in lwt_store(*command, "--data-dir", tmp_path / "slip").output
    assert list(tmp_path.iterdir()) == []


def test_a_deleted_owners_text_leaves_the_disk(store, tmp_path):
    def is_on_disk():
        files = filter(Path.is_file, tmp_path.rglob("*"))
        return any(chain.pack(tokens) in path.read_bytes() for path in files)

    store.add("ann", "a", tokens := list(range(1000, 1020)))
    assert is_on_disk()
    store.run("delete", "ann", "--yes")
    assert not is_on_disk()
