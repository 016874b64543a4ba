"""Queries on stored responses: their history, and their expiry."""

import time
from typing import NamedTuple

from sqlalchemy import Column, Connection, select

from lwt_server.store import eviction, log, shares
from lwt_server.store.records import Session, StoredReply, now
from lwt_server.store.tables import sessions, turns

REPLY_KEY = ""
"""Of a response's one stored reply."""
# Deleting holds up other writers, so each transaction stops after this long.
_DELETING_SECONDS = 0.05


class Found(NamedTuple):
    session: Session
    reply: StoredReply
    messages: bytes


def find(connection: Connection, owner: str, response_id: str) -> Found:
    session = log.find(connection, owner, response_id, "response")
    reply = log.find_reply(connection, session, REPLY_KEY)
    assert reply is not None
    messages = connection.execute(select(turns.c.messages).filter_by(key=session.head))
    return Found(session, reply, messages.scalar_one())


def history_tokens(connection: Connection, response: Session) -> bytes:
    """Those of each turn up to it, packed. They are its log unless one of them restarts."""
    return b"".join(_of_each_turn(connection, response, turns.c.tokens))


def history_messages(connection: Connection, response: Session) -> list[bytes]:
    return _of_each_turn(connection, response, turns.c.messages)


def expire(connection: Connection) -> list[Session]:
    """Delete some that are too old, and return them."""
    deleted, deadline = [], time.monotonic() + _DELETING_SECONDS
    too_old = select(sessions).where(sessions.c.expiry <= now()).limit(1)
    while row := connection.execute(too_old).first():
        deleted.append(log.session_of(row))
        log.delete(connection, deleted[-1])
        if time.monotonic() > deadline:
            break
    return deleted


def check_room(connection: Connection, previous: Session, size: int) -> None:
    """Before a response of at least `size` bytes is generated. Storing it checks again."""
    shares.check_chain(connection, previous, size + shares.RESPONSE_OVERHEAD + shares.TURN_OVERHEAD)


def exceed(connection: Connection, budget: int) -> bool:
    return sum(shares.against_response_budget(connection).values()) > budget


def evict(connection: Connection, budget: int) -> list[Session]:
    """Delete some of those past the budget, and return them."""
    deleted, deadline = [], None
    while sum((held := shares.against_response_budget(connection)).values()) > budget:
        if not (keys := eviction.next_to_go(connection, held, budget)):
            # A damaged row had another size when it was deleted than when it was charged for.
            shares.recount_responses(connection)
        # From here, or choosing among a long chain could leave no time to delete it.
        deadline = deadline or time.monotonic() + _DELETING_SECONDS
        for key in keys:
            row = connection.execute(select(sessions).filter_by(key=key)).one()
            deleted.append(log.session_of(row))
            log.delete(connection, deleted[-1])
            if time.monotonic() > deadline:
                return deleted
    return deleted


def _of_each_turn(connection: Connection, response: Session, column: Column[bytes]) -> list[bytes]:
    query = select(column).where(shares.IN_HISTORY).order_by(turns.c.number)
    if not (values := connection.scalars(query, {"head": response.head}).all()):
        raise log.not_found("response")
    # A turn of format 1 has no messages if its response had been deleted; the next holds them.
    return [value for value in values if value is not None]
