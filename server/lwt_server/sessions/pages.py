"""Moves a snapshot's pages of keys and values into the store and out of it, a batch at a time."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import accumulate
from typing import NamedTuple

from lwt_engine.shared import chain
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.settings import PAGE_SIZE, pages_for
from lwt_server.errors import ApiError
from lwt_server.generation.job import LostPagesError
from lwt_server.offload import offload
from lwt_server.store import log, pages, snapshots
from lwt_server.store.database import Database
from lwt_server.store.pages import BATCH_BYTES, NewPage
from lwt_server.store.records import Session, Snapshot, new_key
from lwt_server.store.snapshots import Room

_MAX_BATCH_PAGES = 256


class PageSource(NamedTuple):
    page_bytes: int
    fetch: Callable[[int, int], Awaitable[bytearray | memoryview | None]]
    """Given the first and a count. None once they are gone."""


def page_bytes_of(config: ModelConfig) -> int:
    return PAGE_SIZE * config.kv.bytes_per_token if config.kv else 0


def page_names(seed: bytes, fingerprint: str, packed_tokens: bytes) -> list[bytes]:
    """Each stands for all the tokens up to its last. Stores hold them, so they may not change."""
    step = PAGE_SIZE * chain.TOKEN_BYTES
    pieces = (packed_tokens[start : start + step] for start in range(0, len(packed_tokens), step))
    root = chain.extend(seed, fingerprint.encode())
    return list(accumulate(pieces, chain.extend, initial=root))[1:]


async def save_with_pages(
    database: Database, session: Session, snapshot: Snapshot, source: PageSource, budget: int
) -> None:
    """The pages that the store lacks, and then the snapshot."""
    length, owner, turn, end = snapshot.ref.length, session.owner, session.head, new_key()
    assert turn
    if len(snapshot.state) + pages_for(length) * source.page_bytes > budget:
        return
    tokens = (await database.read(log.tokens_from, session, 0))[: length * chain.TOKEN_BYTES]
    names = await offload(lambda: page_names(session.seed, snapshot.fingerprint, tokens), length)
    stored = await database.write(snapshots.begin_save, end, owner, turn, names)
    if stored is None:
        return
    is_saved = False
    try:
        for batch in _batches(stored, len(names), source.page_bytes):
            if (data := await source.fetch(batch.start, len(batch))) is None:
                return
            view, size = memoryview(data), source.page_bytes
            new = [NewPage(names[n], view[i * size :][:size]) for i, n in enumerate(batch)]
            lacking = (len(names) - batch.start) * size
            if not await write_in_room(
                database, snapshots.add_pages, end, owner, batch.start, new, lacking, budget
            ):
                return
        is_saved = await write_in_room(
            database, snapshots.put, owner, turn, snapshot, budget, end, session.resume.lasting
        )
    finally:
        with contextlib.suppress(ApiError):
            if not is_saved:
                await database.write_alone(pages.end_save, end, None)
            await collect(database)


async def write_in_room(database: Database, query: Callable[..., Room], *arguments: object) -> bool:
    """Whether there was room for it, after what had to give way."""
    while (room := await database.write(query, *arguments)) == "after collecting":
        await collect(database)
    return room == "found"


async def collect(database: Database) -> None:
    """A read first, since writing alone holds up every turn."""
    if await database.read(pages.can_be_collected):
        while await database.write_alone(pages.collect):
            pass


async def read_pages(
    database: Database, snapshot: Snapshot, page_bytes: int
) -> AsyncIterator[bytes]:
    """A stored snapshot that lacks one is dropped."""
    assert snapshot.turn
    keys, lost = await database.read(pages.of_snapshot, snapshot.turn), []
    if len(keys) == pages_for(snapshot.ref.length):
        for batch in _batches(0, len(keys), page_bytes):
            some = keys[batch.start : batch.stop]
            found = await database.read(pages.read, some)
            if lost := [key for key, content in zip(some, found, strict=True) if content is None]:
                break
            yield b"".join(filter(None, found))
        else:
            return
    await database.write_alone(snapshots.drop, snapshot.turn, lost)
    raise LostPagesError


def _batches(start: int, stop: int, page_bytes: int) -> list[range]:
    step = max(1, min(_MAX_BATCH_PAGES, BATCH_BYTES // page_bytes))
    return [range(first, min(first + step, stop)) for first in range(start, stop, step)]
