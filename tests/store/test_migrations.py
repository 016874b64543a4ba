"""Stores that the first release wrote, with a key and without, and what it answered from them."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import pytest
import safetensors.numpy
from sqlalchemy import MetaData, inspect, select
from sqlalchemy.exc import DBAPIError

from lwt_server.errors import StartError
from lwt_server.store import responses, shares, tables
from lwt_server.store.database import Database, open_dialect
from lwt_server.store.sqlite import FILE_NAME
from tests.helpers.sessions import (
    VERSION_1,
    assert_continues,
    cached,
    checked,
    log_of,
    serving,
    store_flags,
)
from tests.sessions.test_paged_sessions import assert_goes_on

WRITTEN = VERSION_1 / "two-owners"
KEY = "fixture-key"


class Store(NamedTuple):
    folder: object
    url: str | None

    def open(self):
        Database(*self).close()

    @contextmanager
    def connect(self):
        """Without migrating it."""
        dialect = open_dialect(*self)
        with dialect.engine.begin() as connection:
            yield connection
        dialect.engine.dispose()

    def contents(self):
        with self.connect() as connection:
            (found := MetaData()).reflect(connection)
            return {
                name: sorted(map(repr, connection.execute(select(table))))
                for name, table in found.tables.items()
            }

    def layout(self):
        with self.connect() as connection:
            found = inspect(connection)
            parts = found.get_columns, found.get_indexes, found.get_foreign_keys
            return {
                name: [sorted(map(repr, part(name))) for part in parts]
                for name in found.get_table_names()
            }


@pytest.fixture
def new_store(tmp_path_factory, new_store_url):
    return lambda: Store(tmp_path_factory.mktemp("store"), new_store_url())


@pytest.fixture
def old_store(new_store):
    def make():
        store = new_store()
        if not store.url:
            shutil.copy(WRITTEN / FILE_NAME, store.folder)
        with store.connect() as connection:
            if store.url:
                connection.exec_driver_sql((WRITTEN / "postgresql.sql").read_text())
            # Responses last for 30 days.
            connection.exec_driver_sql("UPDATE sessions SET expires_at = expires_at + 9999999999")
        return store

    return make


@pytest.mark.parametrize("key", [KEY, pytest.param("", marks=pytest.mark.slow)])
def test_all_that_was_stored_opens_whole_and_goes_on(old_store, key):
    store = old_store()
    name = "postgresql.json" if store.url else "sqlite.json"
    before = json.loads((WRITTEN / name).read_text())[key]
    flags = [*store_flags(store.url), *(("--api-key", key) if key else ())]
    models = VERSION_1 / "micro", VERSION_1 / "chatml"
    with serving(store.folder, *models, "--slots", "2", *flags) as client:
        client.headers.update({"Authorization": f"Bearer {key}"} if key else {})
        for path, expected in before["reads"].items():
            assert checked(client.get(path)).items() >= expected.items()
        for turn in before["repeats"]:
            headers = {"Idempotency-Key": turn["key"]}
            again = checked(client.post("/v1/completions", json=turn["body"], headers=headers))
            assert again.items() >= turn["reply"].items()
        for session, log in before["logs"].items():
            assert log_of(client, session) == log
            assert cached(assert_continues(client, models[0], session, log)) == max(0, len(log) - 1)
        for follow_up in before["follow_ups"]:
            reply = checked(client.post("/v1/responses", json=follow_up["body"]))
            top = reply["output"][0]["content"][0]["logprobs"][0]["top_logprobs"]
            assert [t["logprob"] for t in top] == pytest.approx(follow_up["logprobs"], abs=1e-4)
            assert reply["usage"]["input_tokens"] == follow_up["input_tokens"]
            if follow_up["body"]["instructions"] != "Other":
                assert reply["usage"]["input_tokens_details"]["cached_tokens"]
        data = (VERSION_1 / "export.safetensors").read_bytes()
        moved = checked(client.post("/v1/sessions/import", content=data))["id"]
        assert cached(assert_continues(client, models[0], moved, [1, 2, 3, 40, 40, 4, 5])) == 6


def test_a_migrated_store_is_laid_out_and_counted_as_a_new_one(old_store, new_store):
    old, new = old_store(), new_store()
    old.open()
    new.open()
    assert old.layout() == new.layout()
    contents = old.contents()
    assert len(contents["snapshot_shares"]) == len(contents["snapshots"]) > 0
    assert len(contents["models"]) == 2
    with old.connect() as connection:
        assert len(shares.of_responses(connection)) == 2


def test_responses_that_fitted_a_budget_still_do_until_they_expire(old_store):
    store = old_store()
    with store.connect() as connection:
        budget = connection.exec_driver_sql(
            "SELECT sum(length(reply) + length(tokens) + 1024) FROM sessions"
            " JOIN replies ON session = sessions.key JOIN turns ON turns.key = head"
            " WHERE kind = 'response'"
        ).scalar()
    store.open()
    with store.connect() as connection:
        assert sum(shares.of_responses(connection).values()) > budget
        assert responses.evict(connection, budget) == []
        connection.execute(tables.sessions.update().filter_by(owner="").values(owner="ann"))
        shares.hand_over(connection, "", "ann")
        assert not responses.exceed(connection, budget)
        assert responses.exceed(connection, budget // 2)
        connection.execute(tables.response_allowances.update().values(expiry=0))
        assert responses.exceed(connection, budget)


def test_servers_that_start_together_migrate_once(old_store):
    alone, shared = old_store(), old_store()
    alone.open()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Store.open, [shared] * 4))
    assert shared.contents() == alone.contents()


_KILLED_BEFORE_THE_COMMIT = """
import os, pathlib, signal, sys
from lwt_server.store import database, migrations

def spill_to_the_disk(connection):
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA cache_size = 1")

migrations.MIGRATIONS[2].before.insert(0, spill_to_the_disk)
migrations.MIGRATIONS[2].after.append(lambda _: os.kill(os.getpid(), signal.SIGKILL))
database.Database(pathlib.Path(sys.argv[1]), sys.argv[2])
"""


def test_a_kill_during_the_migration_changes_nothing(old_store):
    whole, killed = old_store(), old_store()
    before = killed.layout(), killed.contents()
    command = [sys.executable, "-c", _KILLED_BEFORE_THE_COMMIT, killed.folder, killed.url or ""]
    assert subprocess.run(command).returncode == -9
    assert killed.url or (killed.folder / f"{FILE_NAME}-wal").stat().st_size
    assert (killed.layout(), killed.contents()) == before
    killed.open()
    whole.open()
    assert killed.contents() == whole.contents()


def test_damaged_rows_do_not_stop_a_migration(old_store):
    store = old_store()
    with store.connect() as connection:
        connection.execute(tables.replies.update().values(reply=b"\xc1"))
        connection.execute(tables.sessions.update().values(resume=b"\xc1"))
    store.open()
    assert store.contents()["store_format"] == [repr((tables.FORMAT_VERSION,))]


def test_a_server_of_the_older_format_can_no_longer_read_sessions(old_store):
    store = old_store()
    with store.connect() as connection:
        (older := MetaData()).reflect(connection)
    store.open()
    with pytest.raises(DBAPIError), store.connect() as connection:
        connection.execute(select(older.tables["sessions"]))


def test_a_newer_store_is_refused_untouched(new_store):
    store, newer = new_store(), tables.FORMAT_VERSION + 1
    with closing(Database(*store)) as database, database.dialect.transaction("write") as connection:
        connection.execute(tables.store_format.update().values(version=newer))
    before = store.contents(), {path: path.read_bytes() for path in store.folder.iterdir()}
    with pytest.raises(StartError, match=f"has format {newer}"):
        store.open()
    assert (store.contents(), {p: p.read_bytes() for p in store.folder.iterdir()}) == before


@pytest.mark.slow
def test_a_microgpt_snapshot_from_before_pages_is_rebuilt_from_its_tokens(tmp_path):
    shutil.copy(VERSION_1 / "microgpt" / FILE_NAME, tmp_path)
    exported = safetensors.numpy.load_file(VERSION_1 / "microgpt" / "export.safetensors")
    with serving(tmp_path, "microgpt") as client:
        assert log_of(client, "s") == (log := exported["tokens"].tolist())
        assert assert_goes_on(client, "microgpt", "s", log) == 0
