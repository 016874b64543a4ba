"""Queries on the pages of keys and values that stored snapshots list.

Pages form a tree, so snapshots share what their logs begin with. A snapshot, or a save in progress,
holds the way to its last page by a row of `page_ends`. Once nothing holds an end, `collect` moves
it towards the root and deletes the pages that lead only there.
"""

import time
import zlib
from typing import NamedTuple

from sqlalchemy import Connection, Select, bindparam, exists, func, select

from lwt_server.store.records import new_key, now
from lwt_server.store.tables import page_contents, page_ends, pages

BATCH_BYTES = 8 << 20
"""Of pages in one transaction or one message."""
# A save that has added no page for this long has crashed.
_HOLD_SECONDS = 60
_NAMES_PER_QUERY = 500
_COLLECTING_SECONDS = 0.05


class NewPage(NamedTuple):
    name: bytes
    content: bytes | memoryview


def _way_to_root() -> Select[str]:
    last = select(page_ends.c.page).where(page_ends.c.snapshot == bindparam("turn"))
    way = select(pages.c.key, pages.c.parent).where(pages.c.key.in_(last)).cte(recursive=True)
    way = way.union_all(select(pages.c.key, pages.c.parent).where(pages.c.key == way.c.parent))
    return select(pages.c.key).where(pages.c.key.in_(select(way.c.key))).order_by(pages.c.number)


_WAY_TO_ROOT = _way_to_root()
_LOOSE_END = (
    select(page_ends.c.key, page_ends.c.page)
    .where(page_ends.c.snapshot.is_(None))
    .where(page_ends.c.saving.is_(None) | (page_ends.c.held_until <= bindparam("now")))
    .limit(1)
)
_IS_NEEDED = select(
    exists().where(pages.c.parent == bindparam("page"))
    | exists().where(page_ends.c.page == bindparam("page"), page_ends.c.key != bindparam("end"))
)


def begin_save(connection: Connection, end: str, owner: str, turn: str, names: list[bytes]) -> int:
    """Hold those of the first pages that the owner already has, and return how many they are."""
    count, last = _longest_stored(connection, owner, names)
    row = {"key": end, "page": last, "saving": turn, "held_until": now() + _HOLD_SECONDS}
    connection.execute(page_ends.insert(), row)
    return count


def is_saving(connection: Connection, end: str) -> bool:
    """Not once its turn has been deleted, or it has been taken for crashed."""
    return connection.scalar(select(page_ends.c.saving).filter_by(key=end)) is not None


def add(connection: Connection, end: str, owner: str, first: int, new: list[NewPage]) -> None:
    last = connection.scalar(select(page_ends.c.page).filter_by(key=end))
    for number, (name, content) in enumerate(new, first):
        row = {"key": new_key(), "parent": last, "number": number, "owner": owner, "name": name}
        connection.execute(pages.insert(), row | {"size": len(content)})
        last = row["key"]
        contents = {"page": last, "checksum": zlib.crc32(content), "content": content}
        connection.execute(page_contents.insert(), contents)
    held = {"page": last, "held_until": now() + _HOLD_SECONDS}
    connection.execute(page_ends.update().filter_by(key=end), held)


def end_save(connection: Connection, end: str, snapshot: str | None) -> None:
    """Leave the pages to the snapshot of that turn, or to be collected."""
    ended = {"saving": None, "snapshot": snapshot}
    connection.execute(page_ends.update().filter_by(key=end, snapshot=None), ended)


def of_snapshot(connection: Connection, turn: str) -> list[str]:
    return list(connection.scalars(_WAY_TO_ROOT, {"turn": turn}))


def read(connection: Connection, keys: list[str]) -> list[bytes | None]:
    """None for each that is missing or damaged."""
    rows = connection.execute(select(page_contents).where(page_contents.c.page.in_(keys)))
    whole = {
        row.page: row.content
        for row in rows
        if isinstance(row.content, bytes) and zlib.crc32(row.content) == row.checksum
    }
    return [whole.get(key) for key in keys]


def disown(connection: Connection, keys: list[str]) -> None:
    """No later save builds on these."""
    connection.execute(pages.update().where(pages.c.key.in_(keys)).values(name=b""))


def sizes(connection: Connection) -> dict[str, int]:
    query = select(pages.c.owner, func.sum(pages.c.size)).group_by(pages.c.owner)
    return {owner: int(size) for owner, size in connection.execute(query)}


def can_be_collected(connection: Connection) -> bool:
    return connection.execute(_LOOSE_END, {"now": now()}).first() is not None


def collect(connection: Connection) -> bool:
    """Delete some that nothing needs, writing alone. False if there was nothing to do."""
    deleted_bytes, deadline, has_worked = 0, time.monotonic() + _COLLECTING_SECONDS, False
    while loose := connection.execute(_LOOSE_END, {"now": now()}).first():
        (end, key), has_worked = loose, True
        if key is None or connection.scalar(_IS_NEEDED, {"page": key, "end": end}):
            connection.execute(page_ends.delete().filter_by(key=end))
        else:
            page = connection.execute(select(pages).filter_by(key=key)).one()
            moved = {"page": page.parent, "saving": None}
            connection.execute(page_ends.update().filter_by(key=end), moved)
            connection.execute(pages.delete().filter_by(key=key))
            deleted_bytes += page.size
        if deleted_bytes >= BATCH_BYTES or time.monotonic() > deadline:
            break
    return has_worked


def _longest_stored(
    connection: Connection, owner: str, names: list[bytes]
) -> tuple[int, str | None]:
    """Their number, and the last one's key. Two saves at once may each have stored a page."""
    count = 0
    reached: list[str | None] = [None]
    for start in range(0, len(names), _NAMES_PER_QUERY):
        some = names[start : start + _NAMES_PER_QUERY]
        query = select(pages.c.key, pages.c.parent, pages.c.name).filter_by(owner=owner)
        children: dict[tuple[str | None, bytes], list[str | None]] = {}
        for key, parent, name in connection.execute(query.where(pages.c.name.in_(some))):
            children.setdefault((parent, name), []).append(key)
        for name in some:
            if not (keys := [key for last in reached for key in children.get((last, name), [])]):
                return count, reached[0]
            count, reached = count + 1, keys
    return count, reached[0]
