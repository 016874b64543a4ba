"""Sessions through restarts, crashes, evictions, damage and a full disk."""

import asyncio
import contextlib
import random
import resource
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import AsyncMock

import httpx
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from lwt_server.sessions.saver import MAX_UNSAVED, Saver
from lwt_server.store.database import Database
from lwt_server.store.records import ResumeInfo, Session, Snapshot, SnapshotRef
from lwt_server.store.sqlite import FILE_NAME, SQLite
from lwt_server.text.vocabulary import Vocabulary
from tests.helpers.oracle import oracle_logprobs
from tests.helpers.sessions import (
    assert_continues,
    cached,
    checked,
    create,
    delete,
    export,
    fork,
    log_of,
    refusal,
    serving,
    snapshot_bytes,
)
from tests.helpers.support import EOS, TINY, complete, encode, eventually, failed_start

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"
STATE = TINY.state_bytes


def files_hold(folder, data):
    return any(data in path.read_bytes() for path in folder.iterdir())


def packed(tokens):
    return b"".join(token.to_bytes(4, "little") for token in tokens)


def sql(data_dir, statement):
    with contextlib.closing(sqlite3.connect(data_dir / FILE_NAME)) as connection, connection:
        return connection.execute(statement).fetchall()


def is_idle(client):
    return client.get("/health").json()["running"] == 0


class Traffic:
    """Random calls on sessions, beside the logs that they should leave."""

    def __init__(self, folder, seed):
        self.folder, self.random, self.logs = folder, random.Random(seed), {}
        self.vocabulary = Vocabulary(folder / "tokenizer.json", TINY.vocab_size, EOS)

    def act(self, client):
        if not self.logs or self.random.random() < 0.05:
            self.logs[create(client)] = []
        session = self.random.choice(list(self.logs))
        (action,) = self.random.choices(
            [self.turn, self.score, self.fork, self.abort, self.move, self.delete],
            [8, 3, 2, 1, 1, 1],
        )
        action(client, session)

    def turn(self, client, session):
        log = self.logs[session]
        prompt = self.random.choices([5, 6], k=self.random.randint(not log, 3))
        reply = complete(
            client,
            session=session,
            prompt=prompt or "",
            max_tokens=self.random.randint(0, 6),
            stop=self.random.choice([[], ["ac"], [" aab"], ["b aa"]]),
            logit_bias=dict.fromkeys([EOS, 258, 259, 283, 284], 30),
            logprobs=0,
            seed=self.random.randrange(1000),
        )
        (choice,), text = reply["choices"], log + prompt
        sampled = [self.vocabulary.labels.index(label) for label in choice["logprobs"]["tokens"]]
        expected = oracle_logprobs(self.folder, text + sampled)[len(text) - 1 :]
        scores = expected[range(len(sampled)), sampled]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-4)
        assert reply["usage"]["prompt_tokens"] == len(text)
        words, cut = divmod(len(choice["text"]), 5)
        log += prompt + sampled[:words] + encode(self.folder, choice["text"][5 * words :][:cut])

    def score(self, client, session):
        assert_continues(client, self.folder, session, self.logs[session], [7, 8])
        self.logs[session] += [7, 8]

    def fork(self, client, session):
        self.logs[fork(client, session)] = list(self.logs[session])

    def abort(self, client, session):
        body = {"session": session, "prompt": [9], "max_tokens": 250_000, "ignore_eos": True}
        with client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            next(response.iter_lines())

    def move(self, client, session):
        moved = checked(client.post("/v1/sessions/import", content=export(client, session)))
        self.logs[moved["id"]] = list(self.logs[session])

    def delete(self, client, session):
        delete(client, session)
        del self.logs[session]


@pytest.mark.parametrize(("seed", "in_memory", "on_disk"), [(0, 3, 2), (1, 40, 40)])
def test_any_mix_scores_as_a_cold_run_and_leaves_nothing_behind(
    base_folder, tmp_path, seed, in_memory, on_disk
):
    traffic = Traffic(base_folder, seed)
    budgets = {"memory": in_memory * (STATE + 4096), "disk": on_disk * STATE}
    flags = [f"--cache-{tier}={size}" for tier, size in budgets.items()]
    for ending in ("terminate", "kill", None):
        with serving(tmp_path, base_folder, *flags) as client:
            for _ in range(60):
                traffic.act(client)
                assert all(snapshot_bytes(client)[tier] <= limit for tier, limit in budgets.items())
            assert {session: log_of(client, session) for session in traffic.logs} == traffic.logs
            if ending:
                getattr(client.process, ending)()
                client.process.wait()
                continue
            body = {"prompt": [9, 9], "max_tokens": 250_000, "ignore_eos": True, "stream": True}
            with client.stream(
                "POST", "/v1/completions", json=body | {"session": create(client, id="running")}
            ):
                for session in ("running", *traffic.logs):
                    delete(client, session)
            eventually(lambda: not any(snapshot_bytes(client).values()))
            eventually(lambda: is_idle(client))
    for table in ("sessions", "turns", "replies", "snapshots"):
        assert sql(tmp_path, f"SELECT count(*) FROM {table}") == [(0,)]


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
        for prompt in ("First", "Second"):
            complete(client, session="s", prompt=prompt, max_tokens=5, ignore_eos=True)
        return data_dir, log_of(client, "s")


@pytest.fixture
def stored(stopped_server, tmp_path):
    data_dir, log = stopped_server
    return shutil.copytree(data_dir, tmp_path / "data"), log


def test_a_restart_of_the_server_or_the_engine_reads_nothing_again(base_folder, stored):
    data_dir, log = stored
    with serving(data_dir, base_folder) as client:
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
        ):
            sql(data_dir, damage)
            assert cached(assert_continues(client, base_folder, fork(client, "s"), log)) == 0


def test_other_weights_rebuild_the_state(base_folder, stored, tmp_path):
    (data_dir, log), folder = stored, shutil.copytree(base_folder, tmp_path / "base")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"layers.0.k": -weights["layers.0.k"]}, folder / "model.safetensors")
    with serving(data_dir, folder) as client:
        assert cached(assert_continues(client, folder, "s", log)) == 0


def test_another_tokenizer_is_an_error_that_loses_nothing(base_folder, stored, tmp_path):
    (data_dir, log), folder = stored, shutil.copytree(base_folder, tmp_path / "base")
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("aabr", "zzzz"))
    with serving(data_dir, folder) as client:
        turn = client.post("/v1/completions", json={"session": "s", "prompt": "a"})
        assert refusal(turn) == (409, "tokenizer_changed")
        assert log_of(client, "s") == log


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
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        assert_continues(client, base_folder, "s", log)


def test_snapshots_give_way_on_a_disk_that_is_filling_up(stored, monkeypatch):
    data_dir, _ = stored
    database, snapshot = (
        Database(data_dir),
        Snapshot(SnapshotRef(1, b"name"), "weights", bytes(STATE)),
    )
    ((turn,),) = sql(data_dir, "SELECT turn FROM snapshots")
    for free, kept in ((1 << 30, 1), (100 << 20, 0)):
        monkeypatch.setattr(SQLite, "free_bytes", free)
        asyncio.run(Saver(database, None, 1 << 40).store(turn, snapshot))
        assert sql(data_dir, "SELECT count(*) FROM snapshots") == [(kept,)]
    database.close()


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
    assert [(path.name, path.stat().st_mode & 0o77) for path in tmp_path.iterdir()] == [
        (FILE_NAME, 0)
    ]
    assert (tmp_path / FILE_NAME).stat().st_size < 2 * STATE


def test_a_store_that_cannot_be_read_is_refused_untouched(base_folder, stored):
    data_dir, _ = stored
    sql(data_dir, "UPDATE store_format SET version = 2")
    for cause in ("has format 2", "not a database"):
        before = (data_dir / FILE_NAME).read_bytes()
        assert cause in failed_start(base_folder, "--port", "0", "--data-dir", data_dir)
        assert [path.read_bytes() for path in data_dir.iterdir()] == [before]
        (data_dir / FILE_NAME).write_text("Not a database. " * 100)


def test_a_version_1_store_and_export_open_whole(tmp_path):
    """Never regenerate these files: they stand for what users have stored."""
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


def test_a_store_that_falls_behind_keeps_only_the_latest_sessions_waiting():
    engine = AsyncMock(**{"fetch.return_value": None})
    saver, names = Saver(None, engine, budget=1), [b"%d" % n for n in range(MAX_UNSAVED + 9)]
    for name in names:
        fields = {"owner": "", "id": "s", "model": "m", "tokenizer": "t", "seed": b"", "head": "h"}
        saver.note(
            Session(resume=ResumeInfo([SnapshotRef(1, name)]), **fields), model=0, tokens_read=1
        )
    asyncio.run(saver.flush())
    assert [call.args[1] for call in engine.fetch.call_args_list] == names[9:]
