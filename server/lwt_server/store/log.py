"""Queries on sessions and their logs. Each runs inside a transaction."""

import contextlib
import zlib
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, Select, bindparam, exists, func, select

from lwt_engine.shared import chain
from lwt_server.errors import ApiError
from lwt_server.store import shares
from lwt_server.store.ancestry import ancestry, climb, head_is_needed, leads_only_to_child
from lwt_server.store.records import (
    RESPONSE_LIFETIME,
    History,
    Kind,
    NewTurn,
    ResumeInfo,
    Session,
    StoredReply,
    now,
)
from lwt_server.store.tables import replies, sessions, turns

# Writing these again would also rewrite their indexes.
_IDENTITY = {"key", "owner", "kind", "id"}
_STORED_FIELDS = [name for name in Session.__struct_fields__ if name != "unlogged"]
_FIND = select(sessions).filter_by(
    owner=bindparam("owner"), kind=bindparam("kind"), id=bindparam("id")
)


def _turns_from_start() -> Select[int, bytes]:
    ancestors = ancestry()
    ancestors = climb(ancestors, ancestors.c.start > bindparam("start"), ~ancestors.c.restarts)
    query = select(turns.c.start, turns.c.tokens).join(ancestors, ancestors.c.key == turns.c.key)
    return query.order_by(turns.c.number.desc())


def _turns_from_last_raw() -> Select[int, int, bytes | None]:
    ancestors, own = ancestry(), turns.alias()
    is_chat = exists().where(own.c.key == ancestors.c.key, own.c.messages.is_not(None))
    query = select(turns.c.start, func.length(turns.c.tokens).label("size"), turns.c.messages)
    on_the_way = turns.c.key.in_(select(climb(ancestors, is_chat).c.key))
    return query.where(on_the_way).order_by(turns.c.number)


def _leads_only_to_head() -> ColumnElement[bool]:
    ancestors = ancestry()
    return turns.c.key.in_(select(climb(ancestors, leads_only_to_child(ancestors)).c.key))


_TURNS_FROM_START, _HEAD_IS_NEEDED = _turns_from_start(), select(head_is_needed())
_TURNS_FROM_LAST_RAW = _turns_from_last_raw()
_OWN_TURNS_SIZE = shares.TURNS_SIZE.where(_leads_only_to_head())
_DELETE_OWN_TURNS = turns.delete().where(_leads_only_to_head())


def not_found(kind: Kind) -> ApiError:
    return ApiError(404, f"No such {kind}.", kind, f"{kind}_not_found")


def previous_not_found() -> ApiError:
    message = "The previous response was not stored, has expired or was deleted."
    return ApiError(400, message, "previous_response_id", "previous_response_not_found")


def find(connection: Connection, owner: str, session_id: str, kind: Kind = "session") -> Session:
    row = connection.execute(_FIND, {"owner": owner, "kind": kind, "id": session_id}).first()
    if row is None or (row.expiry is not None and row.expiry <= now()):
        raise not_found(kind)
    return session_of(row)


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
    return [session_of(row) for row in rows]


def create(connection: Connection, session: Session) -> None:
    same = select(sessions.c.key).filter_by(owner=session.owner, kind=session.kind, id=session.id)
    if connection.scalar(same):
        raise ApiError(409, "A session with this id exists.", "id", "session_exists")
    if session.head and not has_turn(connection, session.head):
        raise previous_not_found()
    expiry = session.created_at + RESPONSE_LIFETIME if session.kind == "response" else None
    connection.execute(sessions.insert(), _columns(session) | {"expiry": expiry})


def append(
    connection: Connection,
    before: Session,
    after: Session,
    new: NewTurn,
    has_key: bool = False,
) -> None:
    """Only if the session is still as `before`: another process may share the store."""
    current = select(sessions.c.turn).filter_by(key=before.key, owner=before.owner)
    if (turn := connection.scalar(current.with_for_update())) is None:
        raise not_found(before.kind)
    if turn != before.turn:
        message = "Another turn changed this session first."
        raise ApiError(409, message, "session", "session_busy", retry=has_key)
    row = {"parent": before.head, "number": after.turn, "start": before.length}
    connection.execute(turns.insert(), row | {"key": after.head} | new._asdict())
    changed = {name: value for name, value in _columns(after).items() if name not in _IDENTITY}
    connection.execute(sessions.update().filter_by(key=before.key), changed)


def tokens_from(connection: Connection, session: Session, start: int) -> bytes:
    """The log from its token `start` on, packed. Earlier turns are not visited."""
    if session.head and not has_turn(connection, session.head):
        raise not_found(session.kind)
    end, pieces = session.length, []
    for row in connection.execute(_TURNS_FROM_START, {"head": session.head, "start": start}):
        pieces.append(_between(row.tokens, start - row.start, end - row.start))
        end = min(end, row.start)
    pieces.append(_between(session.unlogged, start, end))
    assert len(pieces[-1]) == max(0, end - start) * chain.TOKEN_BYTES
    return b"".join(reversed(pieces))


def _between(packed_tokens: bytes, start: int, end: int) -> bytes:
    return packed_tokens[max(0, start) * chain.TOKEN_BYTES : max(0, end) * chain.TOKEN_BYTES]


def history(connection: Connection, session: Session) -> History:
    rows = connection.execute(_TURNS_FROM_LAST_RAW, {"head": session.head}).all()
    raw_ends = [row.start + row.size // chain.TOKEN_BYTES for row in rows if row.messages is None]
    return History(max(raw_ends, default=0), [row.messages for row in rows if row.messages])


def delete(connection: Connection, session: Session) -> None:
    """With the turns, and so the snapshots, that no other session needs."""
    is_response = session.kind == "response"
    freed = shares.response_size(connection, session) if is_response else 0
    connection.execute(sessions.delete().filter_by(key=session.key))
    head = {"head": session.head}
    if session.head and not connection.scalar(_HEAD_IS_NEEDED, head):
        freed += connection.execute(_OWN_TURNS_SIZE, head).scalar_one() if is_response else 0
        connection.execute(_DELETE_OWN_TURNS, head)
    if freed:
        shares.charge(connection, session.owner, -freed)


def find_reply(connection: Connection, session: Session, key: str) -> StoredReply | None:
    query = select(replies.c.reply).filter_by(session=session.key, idempotency_key=key)
    encoded = connection.scalar(query)
    try:
        return None if encoded is None else msgspec.msgpack.decode(encoded, type=StoredReply)
    except (msgspec.DecodeError, TypeError, ValueError):
        raise ApiError(500, "The stored reply is damaged.", code="store_damaged") from None


def add_reply(connection: Connection, session: Session, key: str, reply: StoredReply) -> None:
    row = {"session": session.key, "idempotency_key": key, "reply": msgspec.msgpack.encode(reply)}
    connection.execute(replies.insert(), row)


def _columns(session: Session) -> dict[str, Any]:
    resume = msgspec.msgpack.encode(session.resume)
    encoded = {"resume": resume, "resume_checksum": zlib.crc32(resume)}
    return {name: getattr(session, name) for name in _STORED_FIELDS} | encoded


def session_of(row: Row[Any]) -> Session:
    fields = {name: getattr(row, name) for name in _STORED_FIELDS}
    fields["resume"] = _resume_of(row)
    return Session(**fields)


def _resume_of(row: Row[Any]) -> ResumeInfo:
    """It is a cache. Without it, the next turn starts from the store and makes another."""
    with contextlib.suppress(msgspec.DecodeError, TypeError, ValueError):
        if row.resume_checksum == zlib.crc32(row.resume):
            return msgspec.msgpack.decode(row.resume, type=ResumeInfo)
    return ResumeInfo([])
