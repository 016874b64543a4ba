"""Queries on the snapshots in the store. Losing one costs time, and never data."""

import time
import zlib
from collections.abc import Callable

import msgspec
from sqlalchemy import CTE, ColumnElement, Connection, bindparam, exists, func, select

from lwt_server.store import log, shares
from lwt_server.store.ancestry import ancestry, climb, leads_only_to_child
from lwt_server.store.records import Session, Snapshot, SnapshotRef
from lwt_server.store.tables import snapshot_shares, snapshots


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
    snapshot = Snapshot(SnapshotRef(row.length, row.name), row.weights, row.state)
    return (
        snapshot if isinstance(row.state, bytes) and _checksum(snapshot) == row.checksum else None
    )


def put(connection: Connection, owner: str, turn: str, snapshot: Snapshot, budget: int) -> None:
    """In place of the one before it, unless a fork needs that."""
    size = len(snapshot.state)
    if size > budget or not log.has_turn(connection, turn):
        return
    connection.execute(_DELETE_SUPERSEDED, {"head": turn})
    while total_bytes(connection) + size > budget:
        if not _evict(connection, incoming={owner: size}):
            return
    share = {"turn": turn, "size": size, "saved_at": time.time_ns()}
    row = {
        "weights": snapshot.fingerprint,
        "state": snapshot.state,
        "checksum": _checksum(snapshot),
    }
    connection.execute(snapshots.insert(), share | row | msgspec.structs.asdict(snapshot.ref))
    connection.execute(snapshot_shares.insert(), share | {"owner": owner})


def drop_one(connection: Connection, budget: int) -> bool:
    """If they exceed the budget. Overwriting one takes as much room in the write-ahead log."""
    return total_bytes(connection) > budget and _evict(connection, incoming={})


def total_bytes(connection: Connection) -> int:
    return int(connection.scalar(select(func.sum(snapshots.c.size))) or 0)


def _evict(connection: Connection, incoming: dict[str, int]) -> bool:
    if turn := shares.snapshot_to_evict(connection, incoming):
        connection.execute(snapshots.delete().filter_by(turn=turn))
    return turn is not None


def _checksum(snapshot: Snapshot) -> int:
    return zlib.crc32(snapshot.state, zlib.crc32(msgspec.msgpack.encode(snapshot.ref)))
