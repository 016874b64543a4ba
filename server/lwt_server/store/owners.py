"""What each owner has in the store, and handing it to another or deleting it."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, inspect, select

from lwt_server.flags.keys import KEYLESS_OWNER, Key, is_hashed_owner
from lwt_server.store import log, pages, shares
from lwt_server.store.dialect import Dialect
from lwt_server.store.offline import explaining_failures
from lwt_server.store.records import Session, seed_after_handover
from lwt_server.store.tables import replies, sessions, snapshots, turns

logger = logging.getLogger(__name__)

# A running server's turns get in between transactions.
_ROWS_PER_TRANSACTION, _DELETING_SECONDS, _PAUSE_SECONDS = 200, 0.05, 0.005
_MAX_ID_LENGTH = 128


class Counts(NamedTuple):
    sessions: int = 0
    responses: int = 0

    def __str__(self) -> str:
        return f"{_count(self.sessions, 'session')} and {_count(self.responses, 'response')}"


class Sizes(NamedTuple):
    log_bytes: int = 0
    """Tokens, messages and stored replies. What forks share is counted once."""
    snapshot_bytes: int = 0


class Moved(NamedTuple):
    old_id: str
    new_id: str


def counts(connection: Connection) -> dict[str, Counts]:
    """This and `sizes` read every version of the store."""
    kinds = (func.count().filter(sessions.c.kind == kind) for kind in ("session", "response"))
    rows = connection.execute(select(sessions.c.owner, *kinds).group_by(sessions.c.owner))
    return {owner: Counts(*numbers) for owner, *numbers in rows}


def sizes(connection: Connection) -> dict[str, Sizes]:
    reached = select(sessions.c.owner, sessions.c.head.label("turn")).cte(recursive=True)
    reached = reached.union(
        select(reached.c.owner, turns.c.parent).join(turns, turns.c.key == reached.c.turn)
    )
    turn_bytes: ColumnElement[int] = func.length(turns.c.tokens)
    if any(column["name"] == "messages" for column in inspect(connection).get_columns(turns.name)):
        turn_bytes += func.coalesce(func.length(turns.c.messages), 0)
    of_turns = (
        select(reached.c.owner, func.sum(turn_bytes), func.sum(snapshots.c.size))
        .join(turns, turns.c.key == reached.c.turn)
        .outerjoin(snapshots, snapshots.c.turn == turns.c.key)
        .group_by(reached.c.owner)
    )
    of_replies = (
        select(sessions.c.owner, func.sum(func.length(replies.c.reply)))
        .join(replies, replies.c.session == sessions.c.key)
        .group_by(sessions.c.owner)
    )
    reply_bytes = {owner: int(size) for owner, size in connection.execute(of_replies)}
    page_bytes = pages.sizes(connection) if inspect(connection).has_table("pages") else {}
    return {
        owner: Sizes(
            log_bytes + reply_bytes.get(owner, 0),
            int(snapshot_bytes or 0) + page_bytes.get(owner, 0),
        )
        for owner, log_bytes, snapshot_bytes in connection.execute(of_turns)
    }


def hand_over(dialect: Dialect, giver: str, recipient: str) -> Iterator[Moved]:
    """Each session moves whole, so a handover that is cut short can be run again."""
    assert giver != recipient
    is_done = False
    while not is_done:
        with dialect.transaction("alone") as connection:
            moved = _move_some(connection, giver, recipient)
            if is_done := _any_session(connection, giver) is None:
                shares.hand_over(connection, giver, recipient)
        yield from moved
        time.sleep(_PAUSE_SECONDS)


def delete(dialect: Dialect, owner: str) -> None:
    while True:
        with dialect.transaction("alone") as connection:
            deadline = time.monotonic() + _DELETING_SECONDS
            while time.monotonic() < deadline:
                if session := _any_session(connection, owner):
                    log.delete(connection, session)
                elif pages.collect(connection):
                    break
                else:
                    return
        time.sleep(_PAUSE_SECONDS)


def reconcile(dialect: Dialect, keys: Sequence[Key]) -> None:
    """At a start: give named owners what their keys made while plain, and count what is left."""
    with explaining_failures(dialect):
        with dialect.transaction("read") as connection:
            stored = counts(connection)
        for key in keys:
            # Hashing a key is slow, and most stores have no such owner.
            if key.name and any(map(is_hashed_owner, stored)) and key.hashed_owner in stored:
                _adopt(dialect, key, stored.pop(key.hashed_owner))
    reached = {key.owner for key in keys} or {KEYLESS_OWNER}
    if left := [held for owner, held in stored.items() if owner not in reached]:
        logger.warning(
            "The store holds %s that no configured key reaches. Configure the old keys again, or "
            "run `lwt store owners` and then `lwt store transfer` or `lwt store delete`.",
            Counts(sum(held.sessions for held in left), sum(held.responses for held in left)),
        )


def _adopt(dialect: Dialect, key: Key, held: Counts) -> None:
    moved = hand_over(dialect, key.hashed_owner, key.owner)
    renamed = sum(session.new_id != session.old_id for session in moved)
    logger.info("%s now owns the %s that one of its keys made.", key.owner, held)
    if renamed:
        message = "%s had an id that %s already used, and got a number after it, as in id.2."
        logger.warning(message, _count(renamed, "session"), key.owner)


def _any_session(connection: Connection, owner: str) -> Session | None:
    row = connection.execute(select(sessions).filter_by(owner=owner).limit(1)).first()
    return None if row is None else log.session_of(row)


def _move_some(connection: Connection, giver: str, recipient: str) -> list[Moved]:
    columns = (sessions.c[name] for name in ("key", "kind", "id", "seed", "former_owners"))
    query = select(*columns).filter_by(owner=giver).limit(_ROWS_PER_TRANSACTION)
    moved = []
    for row in connection.execute(query).all():
        new_id = _free_id(connection, giver, recipient, row.kind, row.id)
        changes = {
            "owner": recipient,
            "former_owners": [*row.former_owners, giver],
            "id": new_id,
            "seed": seed_after_handover(row.seed, recipient),
            # The giver can reach the snapshots that it names. The next turn takes the stored one.
            "resume": b"",
            "resume_checksum": None,
        }
        connection.execute(sessions.update().filter_by(key=row.key), changes)
        moved.append(Moved(row.id, new_id))
    return moved


def _free_id(connection: Connection, giver: str, recipient: str, kind: str, wanted: str) -> str:
    def is_taken(candidate: str, *owners: str) -> bool:
        query = select(sessions.c.key).filter_by(kind=kind, id=candidate)
        return connection.scalar(query.where(sessions.c.owner.in_(owners))) is not None

    if not is_taken(wanted, recipient):
        return wanted
    endings = (f".{number}" for number in itertools.count(2))
    candidates = (wanted[: _MAX_ID_LENGTH - len(ending)] + ending for ending in endings)
    # Nor may it take the id of one that has yet to move.
    return next(candidate for candidate in candidates if not is_taken(candidate, giver, recipient))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
