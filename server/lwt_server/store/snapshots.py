"""Queries on the snapshots in the store. Losing one costs time, and never data."""

import time
import zlib
from collections.abc import Callable
from typing import Literal

import msgspec
from sqlalchemy import CTE, ColumnElement, Connection, Select, bindparam, exists, func, select

from lwt_server.store import log, pages, shares
from lwt_server.store.ancestry import ancestry, climb, leads_only_to_child
from lwt_server.store.pages import NewPage
from lwt_server.store.records import Session, Snapshot, SnapshotRef
from lwt_server.store.tables import snapshot_shares, snapshots, turns

Room = Literal["found", "none", "after collecting"]
"""For a write. Pages that gave way take room until `pages.collect` has deleted them."""


def _way_to_nearest(may_pass: Callable[[CTE], ColumnElement[bool]]) -> Select[str]:
    """The turns from the head up to the first that has a snapshot."""
    ancestors, other = ancestry(), snapshots.alias()
    has_none = ~exists().where(other.c.turn == ancestors.c.key)
    return select(climb(ancestors, has_none, may_pass(ancestors)).c.key)


def _way_to_last_fork() -> Select[str]:
    ancestors = ancestry()
    return select(climb(ancestors, leads_only_to_child(ancestors)).c.key)


_WAY_TO_NEAREST = (
    select(*turns.c["key", "parent", "start", "restarts"], snapshots.c.length)
    .outerjoin(snapshots, snapshots.c.turn == turns.c.key)
    .where(turns.c.key.in_(_way_to_nearest(lambda ancestors: ~ancestors.c.restarts)))
    .order_by(turns.c.number.desc())
)
_DELETE_NEAREST = snapshots.delete().where(
    snapshots.c.turn.in_(_way_to_nearest(leads_only_to_child))
)
_DELETE_LONGER = snapshots.delete().where(
    snapshots.c.turn.in_(_way_to_last_fork()), snapshots.c.length > bindparam("spared")
)


def latest(
    connection: Connection, session: Session, fingerprint: str, max_length: int | None = None
) -> Snapshot | None:
    """The session's last one within that length, if it is whole and was made by these weights."""
    turn = _last_valid(
        connection, session.head, session.length if max_length is None else max_length
    )
    row = connection.execute(select(snapshots).filter_by(turn=turn, weights=fingerprint)).first()
    if row is None:
        return None
    snapshot = Snapshot(SnapshotRef(row.length, row.name), row.weights, row.state, row.turn)
    return (
        snapshot if isinstance(row.state, bytes) and _checksum(snapshot) == row.checksum else None
    )


def _last_valid(connection: Connection, head: str | None, max_length: int) -> str | None:
    """The last turn whose snapshot has read nothing that a later turn replaced."""
    while head and (way := connection.execute(_WAY_TO_NEAREST, {"head": head}).all()):
        for turn in way:
            if isinstance(turn.length, int) and turn.length <= max_length:
                return str(turn.key)
            max_length = min(max_length, turn.start)
        head = None if way[-1].restarts else way[-1].parent
    return None


def put(
    connection: Connection,
    owner: str,
    turn: str,
    snapshot: Snapshot,
    budget: int,
    end: str | None = None,
    lasting: int | None = None,
) -> Room:
    """In place of those before it that no fork needs. `end` is the save of its pages.

    If it has read more than the `lasting` tokens of a chat, one that has not stays beside it.
    """
    size = len(snapshot.state)
    is_wanted = pages.is_saving(connection, end) if end else log.has_turn(connection, turn)
    if size > budget or not is_wanted:
        return "none"
    if lasting is None:
        connection.execute(_DELETE_NEAREST, {"head": turn})
    else:
        spared = lasting if snapshot.ref.length > lasting else 0
        connection.execute(_DELETE_LONGER, {"head": turn, "spared": spared})
    if (room := _make_room(connection, owner, size, budget)) != "found":
        return room
    share = {"turn": turn, "size": size, "saved_at": time.time_ns()}
    row = {
        "weights": snapshot.fingerprint,
        "state": snapshot.state,
        "checksum": _checksum(snapshot),
    }
    connection.execute(snapshots.insert(), share | row | msgspec.structs.asdict(snapshot.ref))
    connection.execute(snapshot_shares.insert(), share | {"owner": owner})
    if end:
        pages.end_save(connection, end, turn)
    return room


def begin_save(
    connection: Connection, end: str, owner: str, turn: str, names: list[bytes]
) -> int | None:
    """As `pages.begin_save`, or None if the turn is gone."""
    is_wanted = log.has_turn(connection, turn)
    return pages.begin_save(connection, end, owner, turn, names) if is_wanted else None


def add_pages(
    connection: Connection,
    end: str,
    owner: str,
    first: int,
    new: list[NewPage],
    lacking_bytes: int,
    budget: int,
) -> Room:
    """Only if there is room for all that the save still lacks."""
    if not pages.is_saving(connection, end):
        return "none"
    if (room := _make_room(connection, owner, lacking_bytes, budget)) == "found":
        pages.add(connection, end, owner, first, new)
    return room


def drop(connection: Connection, turn: str, damaged_pages: list[str]) -> None:
    pages.disown(connection, damaged_pages)
    connection.execute(snapshots.delete().filter_by(turn=turn))


def drop_one(connection: Connection, budget: int) -> bool:
    """If they exceed the budget. Overwriting one takes as much room in the write-ahead log."""
    if total_bytes(connection) <= budget:
        return False
    return pages.collect(connection) or _evict(connection, incoming={})


def total_bytes(connection: Connection) -> int:
    """With their pages."""
    states = int(connection.scalar(select(func.sum(snapshots.c.size))) or 0)
    return states + sum(pages.sizes(connection).values())


def _make_room(connection: Connection, owner: str, size: int, budget: int) -> Room:
    while total_bytes(connection) + size > budget:
        if pages.can_be_collected(connection):
            return "after collecting"
        if not _evict(connection, incoming={owner: size}):
            return "none"
    return "found"


def _evict(connection: Connection, incoming: dict[str, int]) -> bool:
    if turn := shares.snapshot_to_evict(connection, incoming):
        connection.execute(snapshots.delete().filter_by(turn=turn))
    return turn is not None


def _checksum(snapshot: Snapshot) -> int:
    return zlib.crc32(snapshot.state, zlib.crc32(msgspec.msgpack.encode(snapshot.ref)))
