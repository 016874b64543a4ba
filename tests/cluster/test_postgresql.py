"""The store's own tests, on PostgreSQL, and what happens when that is away."""

from contextlib import closing

import httpx
import psutil
import psycopg
import pytest

from benchmarks.postgres import PASSWORD, free_port
from lwt_server.store import log
from lwt_server.store.database import Database
from tests.helpers.sessions import (
    assert_continues,
    cached,
    checked,
    create,
    log_of,
    refusal,
    serving,
)
from tests.helpers.support import complete, eventually, failed_start
from tests.sessions.test_changed_models import *  # noqa: F403
from tests.sessions.test_paged_sessions import *  # noqa: F403
from tests.sessions.test_stored_responses import *  # noqa: F403
from tests.store.test_migrations import *  # noqa: F403
from tests.store.test_pages import *  # noqa: F403
from tests.store.test_store import *  # noqa: F403
from tests.store.test_store import empty

# It reads the files of SQLite.
del test_a_chain_survives_a_restart_and_what_is_not_stored_leaves_no_trace  # noqa: F821


@pytest.fixture(scope="module")
def new_store_url(postgres):
    return postgres.new_database


@pytest.fixture(scope="module")
def alone(base_folder, postgres, tmp_path_factory):
    data_dir = tmp_path_factory.mktemp("data")
    with serving(data_dir, base_folder, "--store", postgres.new_database()) as client:
        yield client
    assert list(data_dir.iterdir()) == []


def test_a_database_that_does_not_answer_is_a_503(alone, postgres, base_folder):
    session, server = create(alone), psutil.Process(postgres.pid)
    processes = [server, *server.children()]
    for process in processes:
        process.suspend()
    try:
        health = checked(httpx.get(f"{alone.base_url}/health", timeout=4))
        assert (health["status"], health["store"]) == ("degraded", "unavailable")
        complete(alone, prompt="a", max_tokens=1)
        response = alone.post("/v1/completions", json={"session": session, "prompt": "a"})
    finally:
        for process in processes:
            process.resume()
    assert refusal(response) == (503, "store_unavailable")
    assert_continues(alone, base_folder, session, [])


def test_a_snapshot_serves_another_server(postgres, base_folder, tmp_path):
    flags = base_folder, "--store", postgres.new_database()
    with serving(tmp_path / "a", *flags) as first:
        complete(first, session=(session := create(first)), prompt=[5] * 40, max_tokens=0)
        eventually(lambda: first.get("/health").json()["snapshot_bytes"]["disk"])
        tokens = log_of(first, session)
    with serving(tmp_path / "b", *flags) as second:
        assert cached(assert_continues(second, base_folder, session, tokens)) == 39


def test_a_database_with_no_encoding_holds_text(store_url, tmp_path):
    with psycopg.connect(store_url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE bare TEMPLATE template0 ENCODING SQL_ASCII LOCALE 'C'")
    url = f"{store_url.rpartition('/')[0]}/bare"
    with closing(Database(tmp_path, url)) as database, database.dialect.transaction("write") as c:
        log.create(c, session := empty("a", model="modèle"))
        assert log.find(c, "", "a") == session


def test_a_store_that_cannot_be_used_is_named_without_its_password(postgres):
    taken = postgres.new_database()
    with psycopg.connect(taken) as connection:
        connection.execute("CREATE TABLE sessions (theirs int)")
    for url, cause in (
        (taken, '"sessions" already exists'),
        (taken.replace(str(postgres.port), str(free_port())), "Connection refused"),
        (taken.replace(PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (taken.replace(PASSWORD, f"{PASSWORD}%"), "not a valid URL"),
        (taken.replace(PASSWORD, f"x@{PASSWORD}"), "%40"),
        (taken.replace(PASSWORD, f"x@{PASSWORD}/y"), "%2F"),
        (taken.replace("postgresql", "mysql"), "postgresql://"),
    ):
        message = failed_start("--store", url)
        assert cause in message
        assert PASSWORD not in message
