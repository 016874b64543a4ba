"""`lwt store`, and what a start does about owners, with no server."""

import logging
import os
from contextlib import closing
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import func, select
from typer.testing import CliRunner

from lwt_engine.shared import chain
from lwt_server.cli import app
from lwt_server.errors import ApiError
from lwt_server.flags.keys import Key
from lwt_server.generation.deltas import Usage
from lwt_server.store import log, owners, shares, snapshots, tables, transactions
from lwt_server.store.database import Database
from lwt_server.store.records import (
    NewTurn,
    ResumeInfo,
    Session,
    Snapshot,
    SnapshotRef,
    StoredReply,
)

REPLY = StoredReply(b"", "id", 0, [], Usage(0, 0, 0))


def lwt_store(*arguments, typed=None, **variables):
    with mock.patch.dict(os.environ, variables):
        result = CliRunner().invoke(app, ["store", *map(str, arguments)], input=typed)
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result


class Store:
    def __init__(self, folder, url):
        self.database = Database(folder, url)
        self.dialect, self._variables = self.database.dialect, {"LWT_DATA_DIR": str(folder)}
        self._variables["LWT_STORE"] = url or ""

    def query(self, query, *arguments):
        with self.dialect.transaction("alone") as connection:
            return query(connection, *arguments)

    def run(self, *arguments, **options):
        return lwt_store(*arguments, **self._variables, **options)

    def add(self, owner, session_id, tokens=(1,), salt="", state=None, kind="session"):
        seed, packed = chain.seed(owner, salt), chain.pack(tokens)
        fields = {"model": "m", "tokenizer": "t", "seed": seed, "resume": ResumeInfo([])}
        before = Session(owner=owner, kind=kind, id=session_id, **fields)
        ref = SnapshotRef(len(tokens), chain.extend(seed, packed))
        after = before.after_turn(packed, ResumeInfo([ref]))
        replies = {"": REPLY} if kind == "response" else {}
        self.query(transactions.commit_turn, before, after, NewTurn(packed), replies, True)
        if state:
            self.query(snapshots.put, owner, after.head, Snapshot(ref, "weights", state), 1 << 20)
        return after

    def logs(self, owner):
        return {
            session.id: chain.unpack(self.query(log.tokens_from, session, 0))
            for session in self.query(log.page, owner, None, False, 100)
        }

    def clear(self):
        for owner in self.query(owners.counts):
            owners.delete(self.dialect, owner)

    def rows(self, table):
        return self.query(lambda c: c.scalar(select(func.count()).select_from(table)))


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory, store_url):
    store = Store(tmp_path_factory.mktemp("store"), store_url)
    with closing(store.database), mock.patch.object(owners, "_ROWS_PER_TRANSACTION", 2):
        yield store


@pytest.fixture
def store(shared_store):
    shared_store.clear()
    return shared_store


def test_owners_are_listed_with_their_sizes_and_keys(store, tmp_path):
    (file := tmp_path / "keys.toml").write_text("ann = ['s3cret-1', 's3cret-2']\nbob = 's3cret-3'")
    plain, promoted = Key("s3cret-4").owner, Key("s3cret-3").owner
    store.add("ann", "a", [7] * 500, state=b"s" * 3000)
    store.query(transactions.fork, "ann", "a", "fork")
    store.add("", "a", [7] * 5, kind="response")
    store.add(promoted, "a", [7] * 2)
    listing = store.run("owners", LWT_API_KEYS_FILE=str(file), LWT_API_KEYS="s3cret-4").stdout
    assert dict(" ".join(line.split()).split(" ", 1) for line in listing.splitlines()) == {
        "OWNER": "SESSIONS RESPONSES LOGS SNAPSHOTS KEYS",
        "keyless": f"0 1 {20 + len(msgspec.msgpack.encode(REPLY))} bytes 0 bytes none",
        "ann": "2 0 2.0 kB 3.0 kB 2",
        "bob": "0 0 0 bytes 0 bytes 1",
        plain: "0 0 0 bytes 0 bytes plain key 1",
        promoted: "1 0 8 bytes 0 bytes goes to bob at the next start",
    }


ids = st.sets(st.sampled_from(["a", "a.2", "a.3", "b", "c" * 128, "c" * 126 + ".2"]))


@settings(max_examples=20)
@given(given_ids=ids, held_ids=ids)
def test_a_handover_loses_nothing_and_renames_only_what_clashes(shared_store, given_ids, held_ids):
    (store := shared_store).clear()
    tokens = iter(range(100))
    for owner, session_ids in ("", given_ids), ("ann", held_ids), ("bob", given_ids):
        for session_id in sorted(session_ids):
            store.add(owner, session_id, [next(tokens)])
    given_logs, held_logs, others = map(store.logs, ("", "ann", "bob"))
    new_ids = dict(owners.hand_over(store.dialect, "", "ann"))
    assert {old for old, new in new_ids.items() if old != new} == given_ids & held_ids
    assert all(len(new_id) <= 128 for new_id in new_ids.values())
    assert len(store.logs("ann")) == len(given_ids) + len(held_ids)
    assert store.logs("ann") == held_logs | {new_ids[old]: log for old, log in given_logs.items()}
    assert (store.logs(""), store.logs("bob")) == ({}, others)


def test_transfer_says_which_ids_changed(store):
    for owner, session_id in ("", "a"), ("", "b"), ("ann", "a"):
        store.add(owner, session_id)
    assert store.run("transfer", "keyless", "ann", LWT_API_KEYS="other").stdout.splitlines() == [
        "a was taken, and is now a.2",
        "Handed over 2 sessions and 0 responses.",
        "No configured key reaches the recipient yet.",
    ]


def test_each_handover_keeps_the_salt_and_the_state_under_new_names(store):
    session = store.add("ann", "a", [1, 2], salt="pepper", state=b"state")
    names = [session.seed, session.resume.snapshots[0].name]
    for giver, recipient in ("ann", ""), ("", "bob"), ("bob", "ann"):
        assert len(list(owners.hand_over(store.dialect, giver, recipient))) == 1
        session = store.query(log.find, recipient, "a")
        assert (session.has_salt("pepper"), session.has_salt("other")) == (True, False)
        start = store.query(transactions.starting_point, session, "weights", 2)
        assert (start.ref.length, start.state, session.resume.snapshots) == (2, b"state", [])
        names += session.seed, start.ref.name
    assert len(set(names)) == len(names)


def test_shares_of_the_budgets_go_with_the_data(store):
    for session_id in "abc":
        store.add("ann", session_id, kind="response", state=b"state")
    size = store.query(shares.of_responses)["ann"]
    store.run("transfer", "ann", "bob")
    ((owner, moved_size),) = store.query(shares.of_responses).items()
    assert (owner, size * 0.9 < moved_size <= size) == ("bob", True)
    assert store.query(lambda c: set(c.scalars(select(tables.snapshot_shares.c.owner)))) == {"bob"}
    store.run("delete", "bob", "--yes")
    assert store.query(shares.of_responses) == {}


def test_a_turn_that_began_before_a_handover_cannot_undo_it(store):
    before = store.add("ann", "a")
    store.run("transfer", "ann", "bob")
    with pytest.raises(ApiError, match="No such session"):
        store.query(
            log.append, before, before.after_turn(b"1234", ResumeInfo([])), NewTurn(b"1234")
        )
    assert (store.logs("ann"), store.logs("bob")) == ({}, {"a": [1]})


def test_delete_asks_and_then_leaves_nothing_of_that_owner(store):
    store.add("ann", "a", state=b"state")
    for child in "bcd":
        store.query(transactions.fork, "ann", "a", child)
    store.add("bob", "a", [2])
    assert store.run("delete", "ann", typed="\n").exit_code == 1
    assert len(store.logs("ann")) == 4
    assert store.run("delete", "ann", "--yes").stdout == "Deleted 4 sessions and 0 responses.\n"
    assert (store.logs("ann"), store.logs("bob")) == ({}, {"a": [2]})
    assert (store.rows(tables.turns), store.rows(tables.snapshots)) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["delete", "s3cret", "--yes"], "has nothing stored"),
        (["delete", "", "--yes"], "has nothing stored"),
        (["transfer", "s3cret", "ann"], "has nothing stored"),
        (["transfer", "keyless", "s3cret"], "is a key"),
        (["transfer", "keyless", "s3cret!"], "neither an owner nor a name"),
        (["transfer", "keyless", ""], "neither an owner nor a name"),
        (["transfer", "keyless", "keyless"], "the same"),
    ],
)
def test_a_slip_changes_nothing_and_repeats_no_key(store, arguments, cause):
    store.add("", "a")
    result = store.run(*arguments, LWT_API_KEYS="s3cret")
    assert (result.exit_code, store.logs("")) == (1, {"a": [1]})
    assert cause in result.output
    assert "s3cret" not in result.output


def test_a_start_gives_names_their_plain_keys_data_and_counts_the_rest(store, caplog):
    def log_of_a_start(*keys):
        caplog.clear()
        with caplog.at_level(logging.INFO, "lwt_server"):
            owners.reconcile(store.dialect, keys)
        assert "s3cret" not in caplog.text
        return [message.partition(". ")[0] for message in caplog.messages]

    for number in 1, 2, 3:
        store.add(Key(f"s3cret-{number}").owner, "a", [number])
    store.add("", "a", kind="response")
    keys = Key("s3cret-1", "ann"), Key("s3cret-2", "ann"), Key("s3cret-3")
    unreached = "The store holds 0 sessions and 1 response that no configured key reaches"
    assert log_of_a_start(*keys) == [
        *["ann now owns the 1 session and 0 responses that one of its keys made."] * 2,
        "1 session had an id that ann already used, and got a number after it, as in id.2.",
        unreached,
    ]
    assert (store.logs("ann"), store.logs(keys[2].owner)) == ({"a": [1], "a.2": [2]}, {"a": [3]})
    assert log_of_a_start(*keys) == [unreached]
    assert log_of_a_start() == [
        "The store holds 3 sessions and 0 responses that no configured key reaches"
    ]
    store.run("transfer", "keyless", "ann")
    assert log_of_a_start(Key("s3cret-new", "ann"), keys[2]) == []
