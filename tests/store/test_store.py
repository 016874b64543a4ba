"""The store's queries, with no server."""

import asyncio
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sqlalchemy import select

from lwt_engine.shared import chain
from lwt_server.errors import ApiError
from lwt_server.generation.deltas import Usage
from lwt_server.store import log, responses, shares, snapshots, tables, transactions
from lwt_server.store.database import Database
from lwt_server.store.records import (
    NewTurn,
    ResumeInfo,
    Session,
    Snapshot,
    SnapshotRef,
    StoredReply,
    new_key,
    now,
)

DAY = 24 * 3600


def empty(session_id, **fields):
    fields = {"owner": "", "model": "m", "tokenizer": "t", "seed": b"s"} | fields
    return Session(id=session_id, resume=ResumeInfo([]), **fields)


@pytest.fixture(scope="module")
def databases(tmp_path_factory, store_url):
    """Two that share a store, as processes would."""
    folder = tmp_path_factory.mktemp("store")
    yield (pair := [Database(folder, store_url), Database(folder, store_url)])
    for database in pair:
        database.close()


@pytest.fixture(scope="module")
def connect(databases):
    @contextmanager
    def in_an_empty_store():
        with databases[0].dialect.transaction("alone") as connection:
            connection.execute(tables.sessions.delete())
            connection.execute(tables.turns.delete())
            connection.execute(tables.response_shares.delete())
            yield connection
            connection.rollback()

    return in_an_empty_store


actions = st.tuples(st.sampled_from(["turn", "turn", "save", "fork", "delete"]), st.integers(0, 9))


@given(st.lists(actions, max_size=40))
def test_the_tree_keeps_exactly_what_its_sessions_need(connect, steps):
    with connect() as connection:
        live = []
        for number, (action, choice) in enumerate(steps):
            if not live:
                live.append((empty(new_key()), [], None))
                log.create(connection, live[0][0])
            session, tokens, saved = live.pop(choice % len(live))
            if action == "delete":
                log.delete(connection, session)
                continue
            if action == "turn":
                new = chain.pack([number] * 2)
                log.append(
                    connection,
                    session,
                    session := session.after_turn(new, ResumeInfo([])),
                    NewTurn(new),
                )
                tokens = [*tokens, number, number]
            elif action == "fork":
                live.append((replace(session, key=new_key(), id=new_key()), tokens, saved))
                log.create(connection, live[-1][0])
            elif session.head:
                snapshot = Snapshot(SnapshotRef(saved := session.length, b"name"), "w", b"state")
                snapshots.put(connection, "", session.head, snapshot, budget=1000)
            live.append((session, tokens, saved))

        for session, tokens, saved in live:
            assert log.find(connection, "", session.id) == session
            for start in {0, len(tokens) // 2, len(tokens)}:
                assert chain.unpack(log.tokens_from(connection, session, start)) == tokens[start:]
            if saved:
                assert snapshots.latest(connection, session, "w").ref.length >= saved
        kept = chain.unpack(b"".join(connection.scalars(select(tables.turns.c.tokens))))
        assert set(kept) == {token for _, tokens, _ in live for token in tokens}


def test_a_session_keeps_one_snapshot_and_the_oldest_give_way(connect):
    with connect() as connection:
        sessions = [empty(name) for name in "abc"]
        for session in sessions:
            log.create(connection, session)
        for index in (0, 0, 0, 1, 0, 2):
            before, tokens = sessions[index], chain.pack([1])
            sessions[index] = after = before.after_turn(tokens, ResumeInfo([]))
            log.append(connection, before, after, NewTurn(tokens))
            snapshot = Snapshot(SnapshotRef(after.length, b"name"), "w", bytes(10))
            snapshots.put(connection, "", after.head, snapshot, budget=25)
        have = [snapshots.latest(connection, session, "w") for session in sessions]
        assert [snapshot and snapshot.ref.length for snapshot in have] == [4, None, 1]


def test_only_responses_expire_and_owners_are_apart(connect):
    with connect() as connection:
        for name, kind, age in (
            ("a", "session", 999),
            ("b", "response", 29),
            ("c", "response", 31),
        ):
            log.create(connection, empty(name, kind=kind, created_at=now() - age * DAY))
        log.create(connection, theirs := empty("a", owner="other"))
        assert log.find(connection, "", "b", "response").id == "b"
        with pytest.raises(ApiError, match="No such response"):
            log.find(connection, "", "c", "response")
        assert [session.id for session in responses.expire(connection)] == ["c"]
        assert log.page(connection, "other", None, False, 9) == [theirs]
        assert [session.id for session in log.page(connection, "", None, False, 9)] == ["a"]


def respond(connection, owner, previous=None, size=1000):
    before = replace(
        previous or empty("", owner=owner), key=new_key(), id=new_key(), kind="response"
    )
    after = before.after_turn(bytes(size), ResumeInfo([]))
    replies = {"": StoredReply(b"", "id", 0, [], Usage(0, 0, 0))}
    transactions.commit_turn(connection, before, after, NewTurn(bytes(size), b"[]"), replies, True)
    return after


def evict(connection, budget):
    evicted = []
    while some := responses.evict(connection, budget):
        evicted += some
    return evicted


def test_the_oldest_responses_give_way_to_a_budget_of_any_size(connect):
    with connect() as connection:
        made = [respond(connection, "") for _ in range(3)]
        total = shares.of_responses(connection)[""]
        for budget, evicted in (sys.maxsize, []), (total, []), (total - 1, made[:1]), (0, made[1:]):
            assert evict(connection, budget) == evicted


@given(
    st.lists(
        st.tuples(st.sampled_from("aaabc"), st.sampled_from(["new", "follow", "delete"])),
        max_size=25,
    ),
    st.randoms(),
)
@settings(max_examples=20)
def test_the_budget_counts_what_is_stored_and_spares_an_equal_share(connect, steps, random):
    budget, live = 9000, []
    with connect() as connection:
        for owner, action in steps:
            own = random.choice([r for r in live if r.owner == owner] or [None])
            if action == "delete" and own:
                log.delete(connection, own)
                live.remove(own)
            else:
                live.append(respond(connection, owner, own if action == "follow" else None))
            before = shares.of_responses(connection)
            for response in evict(connection, budget):
                live.remove(response)
            # Only an owner with no more than its new chain cannot give way itself.
            if action == "new" and own:
                after = shares.of_responses(connection)
                for other in before.keys() - {owner}:
                    assert after.get(other, 0) >= min(before[other], budget / len(before))
        counted = shares.of_responses(connection)
        stored = sum(map(len, connection.scalars(select(tables.turns.c.tokens))))
        assert stored <= sum(counted.values()) <= budget
        shares.recount_responses(connection)
        assert shares.of_responses(connection) == counted


def respond_in_a_chain(connection, owner, count, size):
    made = [respond(connection, owner, size=size)]
    while len(made) < count:
        made.append(respond(connection, owner, made[-1], size))
    return made


def test_small_responses_do_not_take_anothers_chain_below_an_equal_share(connect):
    with connect() as connection:
        theirs = respond_in_a_chain(connection, "b", 5, 12_750)
        for _ in range(32):
            newest = respond(connection, "a")
            assert not {newest.key, theirs[-1].key} & {r.key for r in evict(connection, 100_000)}
            held = shares.of_responses(connection)
            assert held["b"] >= 50_000
            assert sum(held.values()) <= 100_000


def test_a_chains_older_responses_stay_if_deleting_them_would_not_make_room(connect):
    with connect() as connection:
        respond_in_a_chain(connection, "b", 5, 12_750)
        own = [respond(connection, "a", size=20_000) for _ in range(2)]
        assert evict(connection, 100_000) == own[:1]


def test_a_chain_in_use_outlasts_its_owners_other_responses(connect):
    with connect() as connection:
        first, other = respond(connection, "a"), respond(connection, "a", size=9000)
        respond(connection, "a", first, size=9000)
        assert evict(connection, 15_000) == [other]


def test_one_chain_cannot_keep_other_owners_out(connect):
    with connect() as connection:
        theirs = respond_in_a_chain(connection, "b", 2, 48_000)
        respond(connection, "a", size=9000)
        assert evict(connection, 100_000) == theirs


def test_whoever_holds_the_most_snapshots_gives_way(connect):
    def save(owner, size=10):
        snapshot = Snapshot(SnapshotRef(1, b"name"), "w", bytes(size))
        snapshots.put(connection, owner, respond(connection, owner).head, snapshot, budget=40)
        return Counter(connection.scalars(select(tables.snapshot_shares.c.owner)))

    with connect() as connection:
        assert [save("a") for _ in range(5)][-1] == {"a": 4}
        assert [save("b") for _ in range(5)][-1] == {"a": 2, "b": 2}
        assert save("c", size=30) == {"a": 2, "b": 2}
        assert save("c") == {"a": 1, "b": 2, "c": 1}


def test_a_damaged_resume_is_dropped(connect):
    resume = ResumeInfo([SnapshotRef(1, b"name")], b"tail")
    with connect() as connection:
        log.create(connection, session := replace(empty("a"), resume=resume))
        assert log.find(connection, "", "a") == session
        whole = connection.scalar(select(tables.sessions.c.resume))
        for damaged in b"", b"\xc1", whole[:-1], whole.replace(b"\x04tail", b"\x04tale"):
            connection.execute(tables.sessions.update().values(resume=damaged))
            assert log.page(connection, "", None, False, 9) == [
                replace(session, resume=ResumeInfo([]))
            ]
        assert transactions.delete(connection, "", "a", "session").id == "a"


def test_ids_sort_by_code_and_any_text_can_be_looked_up(connect):
    ids = ["B", "_c", "a", "a-b", "a.a", "aa"]
    with connect() as connection:
        for session_id in reversed(ids):
            log.create(connection, empty(session_id))
        assert [session.id for session in log.page(connection, "", None, False, 9)] == ids
        assert [session.id for session in log.page(connection, "", "a\0", False, 9)] == ids[3:]
        with pytest.raises(ApiError, match="No such session"):
            log.find(connection, "", "a\0")


def race(*writes):
    """Each one's error code, or None."""

    async def run():
        return await asyncio.gather(*writes, return_exceptions=True)

    return [result and result.code for result in asyncio.run(run())]


def with_a_turn(database):
    before = empty(new_key())
    after = before.after_turn(b"aaaa", ResumeInfo([]))
    assert race(database.write(log.create, before)) == [None]
    assert race(database.write(log.append, before, after, NewTurn(b"aaaa"))) == [None]
    return after


def test_two_processes_cannot_both_commit_a_turn_or_take_an_id(databases):
    for _ in range(20):
        session, name = with_a_turn(databases[0]), new_key()
        turns = (
            database.write(
                log.append, session, session.after_turn(b"bbbb", ResumeInfo([])), NewTurn(b"bbbb")
            )
            for database in databases
        )
        assert set(race(*turns)) == {None, "session_busy"}
        creations = (database.write(log.create, empty(name)) for database in databases)
        assert set(race(*creations)) == {None, "session_exists"}


def test_forks_and_deletions_that_race_neither_lose_nor_leave_a_turn(databases):
    first, second = databases

    def fork(connection, parent, name):
        log.create(connection, replace(log.find(connection, "", parent.id), key=name, id=name))

    for _ in range(20):
        parent, early, late = with_a_turn(first), new_key(), new_key()
        race(first.write(fork, parent, early))
        family = [parent, replace(parent, key=early)]
        *deleted, forked = race(
            *(
                database.write_alone(log.delete, s)
                for database, s in zip(databases, family, strict=True)
            ),
            second.write(fork, parent, late),
        )
        assert deleted == [None, None]
        assert forked in (None, "session_not_found")
        assert asyncio.run(first.read(log.has_turn, parent.head)) == (forked is None)
