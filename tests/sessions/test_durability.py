"""Sessions through restarts, crashes, evictions, damage and a full disk."""

import asyncio
import contextlib
import json
import resource
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import AsyncMock, Mock

import httpx
import psutil
import pytest

from benchmarks.untrained import write_untrained
from lwt_server.catalog.catalog import Catalog
from lwt_server.sessions import export_format
from lwt_server.sessions.saver import MAX_UNSAVED, Saver
from lwt_server.store.database import Database
from lwt_server.store.log import find
from lwt_server.store.records import ResumeInfo, Session, Snapshot, SnapshotRef
from lwt_server.store.sqlite import FILE_NAME, LOCK_NAME, SQLite
from tests.helpers.families import (
    ALPHABET,
    TINY_CONFIGS,
    byte_level,
    microgpt_json,
    write_mamba,
    write_tiny,
)
from tests.helpers.sessions import (
    RETRY,
    VERSION_1,
    assert_continues,
    cached,
    checked,
    create,
    delete,
    fork,
    log_of,
    refusal,
    serving,
    snapshot_bytes,
    sql,
)
from tests.helpers.support import SPARE_ROWS, TINY, complete, eventually
from tests.sessions.traffic import ENDLESS, Traffic

STATE = TINY.state_bytes
LAST_TURN = {"session": "s", "prompt": "Second", "max_tokens": 5, "ignore_eos": True}


def files_hold(folder, data):
    return any(data in path.read_bytes() for path in folder.iterdir())


def packed(tokens):
    return b"".join(token.to_bytes(4, "little") for token in tokens)


def health(client):
    report = checked(client.get("/health"))
    return report["status"], report["store"]


def is_idle(client):
    return client.get("/health").json()["running"] == 0


def write_microgpt(folder):
    path = folder.with_suffix(".json")
    path.write_text(json.dumps(microgpt_json(ALPHABET, layers=2, window=512)))
    return path


# Each writes a small model, given where, and returns what to serve.
FAMILIES = {name: partial(write_tiny, family=name) for name in TINY_CONFIGS} | {
    "lwt": lambda folder: write_untrained(folder, TINY, SPARE_ROWS),
    "mamba2": lambda folder: write_mamba(folder, byte_level, None),
    "microgpt": write_microgpt,
}


@pytest.mark.parametrize(
    ("families", "seed", "in_memory", "on_disk"),
    [
        pytest.param(["lwt", "mamba2", "microgpt", "qwen3_5"], 0, 3, 2, id="together"),
        *(
            pytest.param([family], *case, id=f"{family}-{case[0]}", marks=pytest.mark.slow)
            for family in FAMILIES
            for case in ((0, 3, 2), (1, 40, 40))
        ),
    ],
)
def test_any_mix_scores_as_a_cold_run_and_leaves_nothing_behind(
    tmp_path, families, seed, in_memory, on_disk
):
    sources, data_dir = [FAMILIES[name](tmp_path / name) for name in families], tmp_path / "data"
    models = Catalog(list(map(str, sources)), data_dir).models.values()
    traffic, state = Traffic(models, seed), max(model.config.state_bytes for model in models)
    with_pages = max(export_format.snapshot_bytes(model.config, tokens=200) for model in models)
    budgets = {"memory": in_memory * len(models) * (state + 4096), "disk": on_disk * with_pages}
    flags = [f"--cache-{tier}={size}B" for tier, size in budgets.items()]
    for ending in ("terminate", "kill", None):
        with serving(data_dir, *sources, "--slots", "4", *flags) as client:
            for _ in range(60):
                traffic.act(client)
                held = snapshot_bytes(client)
                assert all(held[tier] <= limit for tier, limit in budgets.items())
            assert {session: log_of(client, session) for session in traffic.logs} == traffic.logs
            if ending:
                getattr(client.process, ending)()
                client.process.wait()
                continue
            body = ENDLESS | {"session": create(client, id="running")}
            with client.stream("POST", "/v1/completions", json=body):
                for session in ("running", *traffic.logs):
                    delete(client, session)
            eventually(lambda: not any(snapshot_bytes(client).values()))
            eventually(lambda: is_idle(client))
    for table in (
        "sessions",
        "turns",
        "replies",
        "snapshots",
        "snapshot_shares",
        "pages",
        "page_ends",
    ):
        assert sql(data_dir, f"SELECT count(*) FROM {table}") == [(0,)]


def test_kill_9_under_load_loses_no_acknowledged_turn(base_folder, tmp_path):
    def turn(session, number):
        fields = {"prompt": [1 + number % 200], "max_tokens": 2, "logit_bias": {300: 100}}
        key = {"Idempotency-Key": str(number)}
        checked(client.post("/v1/completions", json=fields | {"session": session}, headers=key))

    def converse(session):
        with contextlib.suppress(httpx.TransportError):
            while True:
                turn(session, acknowledged[session])
                acknowledged[session] += 1

    with serving(tmp_path, base_folder, "--slots", "4") as client, ThreadPoolExecutor(8) as pool:
        acknowledged = {create(client): 0 for _ in range(8)}
        conversations = pool.map(converse, acknowledged)
        eventually(lambda: min(acknowledged.values()) >= 10)
        client.process.kill()
        list(conversations)
    with serving(tmp_path, base_folder) as client:
        for session, count in acknowledged.items():
            log = [token for number in range(count + 1) for token in (1 + number % 200, 300, 300)]
            assert log_of(client, session) in (log[:-3], log)
            # Whether or not the turn in flight was stored, its retry leaves it there once.
            turn(session, count)
            assert_continues(client, base_folder, session, log)


@pytest.fixture(scope="module")
def stopped_server(base_folder, tmp_path_factory):
    """The data folder, and the log of its session "s"."""
    data_dir = tmp_path_factory.mktemp("stopped")
    with serving(data_dir, base_folder) as client:
        create(client, id="s")
        for turn in (LAST_TURN | {"prompt": "First"}, LAST_TURN):
            complete(client, **turn)
        return data_dir, log_of(client, "s")


@pytest.fixture
def stored(stopped_server, tmp_path):
    data_dir, log = stopped_server
    return shutil.copytree(data_dir, tmp_path / "data"), log


def test_a_restart_of_the_server_or_the_engine_reads_nothing_again(base_folder, stored):
    data_dir, log = stored
    with serving(data_dir, base_folder) as client:
        retry = client.post("/v1/completions", json=LAST_TURN, headers=RETRY)
        assert refusal(retry) == (409, "turn_already_stored")
        assert cached(assert_continues(client, base_folder, "s", log)) == len(log) - 1
        log = [*log, 7, 8, 9]
        eventually(lambda: sql(data_dir, "SELECT length FROM snapshots") == [(len(log) - 1,)])
        psutil.Process(client.process.pid).children()[0].kill()
        eventually(lambda: client.get("/health").status_code == 503)
        eventually(lambda: client.get("/health").status_code == 200)
        assert cached(assert_continues(client, base_folder, "s", log)) == len(log) - 1


def test_a_missing_or_corrupt_snapshot_is_rebuilt(base_folder, stored):
    data_dir, log = stored
    with serving(data_dir, base_folder, "--cache-memory", "0") as client:
        assert cached(assert_continues(client, base_folder, fork(client, "s"), log)) > 0
        for damage in (
            "UPDATE snapshots SET length = length - 1",
            "UPDATE snapshots SET length = length + 1, state = zeroblob(size)",
            "UPDATE snapshots SET state = 'text'",
            "DELETE FROM snapshots",
            "UPDATE sessions SET resume = 'text'",
            "UPDATE sessions SET resume = zeroblob(length(resume))",
        ):
            sql(data_dir, damage)
            assert cached(assert_continues(client, base_folder, fork(client, "s"), log)) == 0
        for session in checked(client.get("/v1/sessions"))["data"]:
            delete(client, session["id"])


def test_a_full_disk_fails_the_turn_and_loses_nothing(base_folder, stored):
    data_dir, log = stored
    with serving(data_dir, base_folder) as client:
        _, limit = resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (0, limit))
        body = {"session": "s", "prompt": "More", "max_tokens": 3}
        assert refusal(client.post("/v1/completions", json=body)) == (503, "store_unavailable")
        events = client.post("/v1/completions", json=body | {"stream": True}).text
        assert "store_unavailable" in events
        assert '"finish_reason":"' not in events
        complete(client, prompt="Stateless requests go on.")
        assert health(client) == ("degraded", "unavailable")
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        assert_continues(client, base_folder, "s", log)
        assert health(client) == ("ok", "ok")


def test_snapshots_give_way_on_a_disk_that_is_filling_up(stored, monkeypatch):
    data_dir, _ = stored
    database, snapshot = (
        Database(data_dir),
        Snapshot(SnapshotRef(1, b"name"), "weights", bytes(STATE)),
    )
    session = asyncio.run(database.read(find, "", "s"))
    for free, kept in ((1 << 30, 1), (100 << 20, 0)):
        monkeypatch.setattr(SQLite, "free_bytes", free)
        asyncio.run(Saver(database, None, 1 << 40).store(session, snapshot))
        assert sql(data_dir, "SELECT count(*) FROM snapshots") == [(kept,)]
    database.close()


@pytest.mark.slow
def test_a_reader_of_the_store_delays_only_the_scrubbing_of_a_deletion(base_folder, stored):
    data_dir, log = stored
    with serving(data_dir, base_folder) as client:
        with contextlib.closing(sqlite3.connect(data_dir / FILE_NAME)) as backup:
            backup.executescript("BEGIN; SELECT * FROM turns")
            delete(client, "s")
            complete(client, session=create(client), prompt="Meanwhile")
        eventually(lambda: not files_hold(data_dir, packed(log[:5])))


def test_only_living_sessions_text_is_on_the_disk(base_folder, tmp_path):
    stateless, trunk, branch = ([first, *range(101, 120)] for first in (1, 2, 3))
    with serving(tmp_path, base_folder) as client:
        empty_size = sql(tmp_path, "PRAGMA page_count")
        complete(client, prompt=stateless)
        complete(client, session=create(client, id="parent"), prompt=trunk, max_tokens=0)
        child = fork(client, "parent")
        complete(client, session="parent", prompt=branch, max_tokens=0)
        eventually(lambda: snapshot_bytes(client)["disk"] == 2 * STATE)
        assert files_hold(tmp_path, packed(branch))
        delete(client, "parent")
        held = [files_hold(tmp_path, packed(text)) for text in (stateless, trunk, branch)]
        assert (held, snapshot_bytes(client)["disk"]) == ([False, True, False], STATE)
        delete(client, child)
        assert not files_hold(tmp_path, packed(trunk))
    assert {path.name for path in tmp_path.iterdir()} <= {FILE_NAME, LOCK_NAME}
    assert not any(path.stat().st_mode & 0o77 for path in tmp_path.iterdir())
    assert sql(tmp_path, "PRAGMA page_count") == empty_size


@pytest.mark.slow
def test_a_version_1_store_and_export_open_whole(tmp_path):
    model = VERSION_1 / "micro"
    shutil.copy(VERSION_1 / FILE_NAME, tmp_path)
    trunk = [1, 2, 3, 40, 40]
    logs = {"parent": [*trunk, 4, 5], "child": trunk, "empty": [], "moved": [*trunk, 4, 5]}
    with serving(tmp_path, model) as client:
        data = (VERSION_1 / "export.safetensors").read_bytes()
        assert checked(client.post("/v1/sessions/import?id=moved", content=data))["turns"] == 2
        body = {"prompt": [1, 2, 3], "max_tokens": 2, "logit_bias": {40: 100}, "logprobs": 1}
        key = {"Idempotency-Key": "first"}
        again = client.post("/v1/completions", json=body | {"session": "parent"}, headers=key)
        assert checked(again)["choices"][0]["logprobs"]["tokens"] == ["H", "H"]
        assert {s["id"] for s in checked(client.get("/v1/sessions"))["data"]} == logs.keys()
        for session, log in logs.items():
            assert log_of(client, session) == log
            assert cached(assert_continues(client, model, session, log)) == max(0, len(log) - 1)


def test_a_store_that_falls_behind_keeps_each_owners_latest_sessions_waiting():
    engine = AsyncMock(**{"fetch.return_value": None})
    saver, names = Saver(None, engine, budget=1), [b"%d" % n for n in range(MAX_UNSAVED + 9)]
    for name in names:
        fields = {"id": "s", "model": "m", "tokenizer": "t", "seed": b"", "head": "h"}
        owner, resume = "quiet" if name == b"0" else "busy", ResumeInfo([SnapshotRef(1, name)])
        saver.note(Session(owner=owner, resume=resume, **fields), Mock(), 1, resume.snapshots)
    asyncio.run(saver.flush())
    assert [call.args[1] for call in engine.fetch.call_args_list] == [b"0", *names[10:]]
