"""Queries on the snapshots in the store. Losing one costs time, and never data."""

import time
import zlib
from collections.abc import Callable
from typing import Literal

import msgspec
from sqlalchemy import CTE, ColumnElement, Connection, bindparam, exists, func, select

from lwt_server.store import log, pages, shares
from lwt_server.store.ancestry import ancestry, climb, leads_only_to_child
from lwt_server.store.pages import NewPage
from lwt_server.store.records import Session, Snapshot, SnapshotRef
from lwt_server.store.tables import snapshot_shares, snapshots

Room = Literal["found", "none", "after collecting"]
"""For a write. Pages that gave way take room until `pages.collect` has deleted them."""


def _is_nearest(may_pass: Callable[[CTE], ColumnElement[bool]]) -> ColumnElement[bool]:
    """Whether a snapshot is the first on the way up from the head."""
    ancestors, other = ancestry(), snapshots.alias()
    has_none = ~exists().where(other.c.turn == ancestors.c.key)
    return snapshots.c.turn.in_(select(climb(ancestors, has_none, may_pass(ancestors)).c.key))


_LATEST = select(snapshots).where(
    _is_nearest(lambda ancestors: ~ancestors.c.restarts),
    snapshots.c.weights == bindparam("weights"),
)
_DELETE_SUPERSEDED = snapshots.delete().where(_is_nearest(leads_only_to_child))


def latest(connection: Connection, session: Session, fingerprint: str) -> Snapshot | None:
    """The session's last one, if it is whole and was made by these weights."""
    row = connection.execute(_LATEST, {"head": session.head, "weights": fingerprint}).first()
    if row is None:
        return None
    snapshot = Snapshot(SnapshotRef(row.length, row.name), row.weights, row.state, row.turn)
    return (
        snapshot if isinstance(row.state, bytes) and _checksum(snapshot) == row.checksum else None
    )


def put(
    connection: Connection,
    owner: str,
    turn: str,
    snapshot: Snapshot,
    budget: int,
    end: str | None = None,
) -> Room:
    """In place of the one before it, unless a fork needs that. `end` is the save of its pages."""
    size = len(snapshot.state)
    is_wanted = pages.is_saving(connection, end) if end else log.has_turn(connection, turn)
    if size > budget or not is_wanted:
        return "none"
    connection.execute(_DELETE_SUPERSEDED, {"head": turn})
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
