"""Turns that replace the end of the log."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from lwt_engine.shared import chain
from lwt_server.store import log, snapshots
from lwt_server.store.database import Database
from lwt_server.store.records import NewTurn, ResumeInfo, Session, Snapshot, SnapshotRef, new_key

turns = st.tuples(st.integers(0, 6), st.integers(1, 6), st.integers(0, 6))


def test_a_log_is_what_its_turns_left_and_no_snapshot_has_read_other_tokens(
    tmp_path, new_store_url
):
    database = Database(tmp_path, new_store_url())

    @settings(max_examples=25, deadline=None)
    @given(st.lists(turns, max_size=8))
    def check(steps):
        session = Session(
            owner="", id=new_key(), model="", tokenizer="", seed=b"", resume=ResumeInfo([])
        )
        tokens, saved = [], []
        with database.dialect.transaction("write") as connection:
            log.create(connection, session)
            for number, (dropped, added, unread) in enumerate(steps):
                before, new = session.cut(max(0, len(tokens) - dropped)), [number] * added
                session = before.after_turn(chain.pack(new), ResumeInfo([]))
                log.append(connection, before, session, NewTurn(chain.pack(new)))
                tokens = tokens[: before.length] + new
                if unread < 4 and (read := tokens[: max(0, len(tokens) - unread)]):
                    saved.append(read)
                    snapshot = Snapshot(SnapshotRef(len(read), b""), "w", chain.pack(read))
                    # As if a fork had each, so that none supersedes another.
                    log.create(connection, replace(session, key=new_key(), id=new_key()))
                    snapshots.put(connection, "", session.head, snapshot, budget=1 << 20)
                for start in range(len(tokens) + 1):
                    assert log.tokens_from(connection, session, start) == chain.pack(tokens[start:])
                valid = [read for read in saved if tokens[: len(read)] == read]
                found = snapshots.latest(connection, session, "w")
                assert (found and chain.unpack(found.state)) == (valid[-1] if valid else None)

    check()
    database.close()
