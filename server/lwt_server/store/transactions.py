"""What sessions ask of the store in one transaction, made of the queries beside this file."""

from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from lwt_engine.shared import chain
from lwt_server.store import log, shares, snapshots
from lwt_server.store.records import (
    History,
    Kind,
    NewTurn,
    ResumeInfo,
    Session,
    Snapshot,
    SnapshotRef,
    StoredReply,
    new_key,
    now,
)


class StartingPoint(NamedTuple):
    """A state, and the rest of a session's log after it."""

    ref: SnapshotRef
    packed_tokens: bytes
    snapshot: Snapshot | None = None
    """None if it is the empty state, or if the engine should have it."""

    @property
    def state(self) -> memoryview | None:
        return memoryview(self.snapshot.state) if self.snapshot else None


def find_with_reply(
    connection: Connection, owner: str, session_id: str, kind: Kind, reply_key: str | None
) -> tuple[Session, StoredReply | None]:
    session = log.find(connection, owner, session_id, kind)
    return session, None if reply_key is None else log.find_reply(connection, session, reply_key)


def find_with_tokens(
    connection: Connection, owner: str, session_id: str, last: int | None = None
) -> tuple[Session, bytes]:
    """With its whole log, or that many of the last tokens."""
    session = log.find(connection, owner, session_id)
    start = 0 if last is None else max(0, session.length - last)
    return session, log.tokens_from(connection, session, start)


def find_whole(
    connection: Connection, owner: str, session_id: str
) -> tuple[Session, bytes, History]:
    session, tokens = find_with_tokens(connection, owner, session_id)
    return session, tokens, log.history(connection, session)


def history_with_tokens(connection: Connection, session: Session) -> tuple[History, bytes]:
    """With the log after its frozen prefix."""
    history = log.history(connection, session)
    return history, log.tokens_from(connection, session, history.frozen)


def starting_point(
    connection: Connection, session: Session, fingerprint: str, max_length: int
) -> StartingPoint:
    """The stored snapshot if it has read at most `max_length` tokens, and else the empty state."""
    snapshot = snapshots.latest(connection, session, fingerprint, max_length)
    if snapshot is None:
        return StartingPoint(SnapshotRef(0, session.seed), log.tokens_from(connection, session, 0))
    tokens = log.tokens_from(connection, session, snapshot.ref.length)
    # Its stored name may be one that a former owner can reach.
    ref = SnapshotRef(snapshot.ref.length, chain.extend(session.seed, snapshot.ref.name))
    return StartingPoint(ref, tokens, snapshot)


def commit_turn(
    connection: Connection,
    before: Session,
    after: Session,
    new: NewTurn,
    replies: dict[str, StoredReply],
    is_new: bool,
) -> None:
    """`replies` are kept under their idempotency keys."""
    if is_new:
        log.create(connection, before)
    log.append(connection, before, after, new, has_key=bool(replies))
    for key, reply in replies.items():
        log.add_reply(connection, after, key, reply)
    if after.kind == "response":
        shares.charge_for(connection, after)


def create_with_turns(connection: Connection, empty: Session, new: list[NewTurn]) -> Session:
    log.create(connection, session := empty)
    for turn in new:
        # The engine has no snapshot: the next turn finds a stored one, or else reads the log.
        before, session = session, session.after_turn(turn.tokens, ResumeInfo([]))
        log.append(connection, before, session, turn)
    return session


def fork(
    connection: Connection, owner: str, parent_id: str, child_id: str
) -> tuple[Session, Session]:
    """Returns the parent and the child."""
    parent = log.find(connection, owner, parent_id)
    child = replace(
        parent, key=new_key(), id=child_id, created_at=now(), updated_at=now(), last_request=None
    )
    log.create(connection, child)
    return parent, child


def delete(connection: Connection, owner: str, session_id: str, kind: Kind) -> Session:
    session = log.find(connection, owner, session_id, kind)
    log.delete(connection, session)
    return session
