"""Queries on sessions and their logs. Each runs inside a transaction."""

from typing import Any

import msgspec
from sqlalchemy import (
    CTE,
    BigInteger,
    ColumnElement,
    Connection,
    Row,
    bindparam,
    exists,
    func,
    literal,
    select,
)

from lwt_engine.shared import chain
from lwt_server.errors import ApiError
from lwt_server.store.records import RESPONSE_LIFETIME, Kind, ResumeInfo, Session, StoredReply, now
from lwt_server.store.tables import replies, sessions, turns

RESPONSE_OVERHEAD = 1024
"""About what a response's rows and indexes take beside its text."""

_FIND = select(sessions).filter_by(
    owner=bindparam("owner"), kind=bindparam("kind"), id=bindparam("id")
)


def not_found(kind: Kind) -> ApiError:
    return ApiError(404, f"No such {kind}.", kind, f"{kind}_not_found")


def previous_not_found() -> ApiError:
    message = "The previous response was not stored, has expired or was deleted."
    return ApiError(400, message, "previous_response_id", "previous_response_not_found")


def find(connection: Connection, owner: str, session_id: str, kind: Kind = "session") -> Session:
    row = connection.execute(_FIND, {"owner": owner, "kind": kind, "id": session_id}).first()
    if row is None or (row.expires_at is not None and row.expires_at <= now()):
        raise not_found(kind)
    return _session(row)


def has_turn(connection: Connection, turn: str) -> bool:
    return connection.scalar(select(turns.c.key).filter_by(key=turn)) is not None


def page(
    connection: Connection, owner: str, after: str | None, descending: bool, limit: int
) -> list[Session]:
    """In order of id, so that `after` need not exist any more."""
    query, ids = select(sessions).filter_by(owner=owner, kind="session"), sessions.c.id
    if after:
        query = query.where(ids < after if descending else ids > after)
    rows = connection.execute(query.order_by(ids.desc() if descending else ids).limit(limit))
    return [_session(row) for row in rows]


def create(connection: Connection, session: Session) -> None:
    same = select(sessions.c.key).filter_by(owner=session.owner, kind=session.kind, id=session.id)
    if connection.scalar(same):
        raise ApiError(409, "A session with this id exists.", "id", "session_exists")
    if session.head and not has_turn(connection, session.head):
        raise previous_not_found()
    expires_at = session.created_at + RESPONSE_LIFETIME if session.kind == "response" else None
    connection.execute(sessions.insert(), _columns(session) | {"expires_at": expires_at})


def append(
    connection: Connection,
    before: Session,
    after: Session,
    packed_tokens: bytes,
    has_key: bool = False,
) -> None:
    """Only if the session is still as `before`: another process may share the store."""
    current = select(sessions.c.turn).filter_by(key=before.key).with_for_update()
    if (turn := connection.scalar(current)) is None:
        raise not_found(before.kind)
    if turn != before.turn:
        message = "Another turn changed this session first."
        raise ApiError(409, message, "session", "session_busy", retry=has_key)
    row = {"parent": before.head, "number": after.turn, "start": before.length}
    connection.execute(turns.insert(), row | {"key": after.head, "tokens": packed_tokens})
    connection.execute(sessions.update().filter_by(key=before.key), _columns(after))


def tokens_from(connection: Connection, session: Session, start: int) -> bytes:
    """The log from its token `start` on, packed. Earlier turns are not visited."""
    if session.head and not has_turn(connection, session.head):
        raise not_found(session.kind)
    ancestors = ancestry(session.head)
    ancestors = climb(ancestors, ancestors.c.start > start)
    query = select(turns.c.start, turns.c.tokens).join(ancestors, ancestors.c.key == turns.c.key)
    rows = connection.execute(query.order_by(turns.c.number))
    return b"".join(row.tokens[max(0, start - row.start) * chain.TOKEN_BYTES :] for row in rows)


def delete(connection: Connection, session: Session) -> None:
    """With the turns, and so the snapshots, that no other session needs."""
    connection.execute(sessions.delete().filter_by(key=session.key))
    head = literal(session.head)
    if session.head and not connection.scalar(select(_is_needed(head, literal("")))):
        ancestors = ancestry(session.head)
        own = select(climb(ancestors, leads_only_to_child(ancestors)).c.key)
        connection.execute(turns.delete().where(turns.c.key.in_(own)))


def expired(connection: Connection, budget: int, limit: int) -> list[Session]:
    """Responses that are too old, or that newer ones have pushed past the budget."""
    size = func.length(replies.c.reply) + func.length(turns.c.tokens) + RESPONSE_OVERHEAD
    newer = func.sum(size, type_=BigInteger).over(order_by=sessions.c.key.desc())
    totals = (
        select(sessions.c.key, newer.label("bytes"))
        .join(replies, replies.c.session == sessions.c.key)
        .join(turns, turns.c.key == sessions.c.head)
        .where(sessions.c.kind == "response")
        .subquery()
    )
    pushed_out = sessions.c.key.in_(select(totals.c.key).where(totals.c.bytes > budget))
    query = select(sessions).where((sessions.c.expires_at <= now()) | pushed_out).limit(limit)
    return [_session(row) for row in connection.execute(query)]


def find_reply(connection: Connection, session: Session, key: str) -> StoredReply | None:
    query = select(replies.c.reply).filter_by(session=session.key, idempotency_key=key)
    encoded = connection.scalar(query)
    return None if encoded is None else msgspec.msgpack.decode(encoded, type=StoredReply)


def add_reply(connection: Connection, session: Session, key: str, reply: StoredReply) -> None:
    row = {"session": session.key, "idempotency_key": key, "reply": msgspec.msgpack.encode(reply)}
    connection.execute(replies.insert(), row)


def ancestry(turn: str | None) -> CTE:
    """Just `turn`, for `climb` to go on from."""
    return (
        select(turns.c.key, turns.c.parent, turns.c.start).filter_by(key=turn).cte(recursive=True)
    )


def climb(ancestors: CTE, *conditions: ColumnElement[bool]) -> CTE:
    """Add the parent of each turn on the way that meets the conditions."""
    parent = turns.alias()
    step = select(parent.c.key, parent.c.parent, parent.c.start)
    return ancestors.union_all(step.where(parent.c.key == ancestors.c.parent, *conditions))


def leads_only_to_child(ancestors: CTE) -> ColumnElement[bool]:
    return ~_is_needed(ancestors.c.parent, ancestors.c.key)


def _is_needed(turn: ColumnElement[Any], except_child: ColumnElement[Any]) -> ColumnElement[bool]:
    child = turns.alias()
    has_other_child = exists().where(child.c.parent == turn, child.c.key != except_child)
    return has_other_child | exists().where(sessions.c.head == turn)


def _columns(session: Session) -> dict[str, Any]:
    return msgspec.structs.asdict(session) | {"resume": msgspec.msgpack.encode(session.resume)}


def _session(row: Row[Any]) -> Session:
    fields = {name: getattr(row, name) for name in Session.__struct_fields__}
    fields["resume"] = msgspec.msgpack.decode(row.resume, type=ResumeInfo)
    return Session(**fields)
