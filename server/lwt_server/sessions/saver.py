"""Copies sessions' latest snapshots from the engine to the store, after their turns have ended."""

import asyncio
import contextlib
import time
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from lwt_server.catalog.catalog import ServedModel
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.sessions.pages import PageSource, page_bytes_of, save_with_pages, write_in_room
from lwt_server.store import snapshots
from lwt_server.store.database import Database
from lwt_server.store.records import Session, Snapshot, SnapshotRef

# Turns in quick succession share one write, until this much would have to be read again.
_QUIET_SECONDS = 1
_URGENT_TOKENS = 4096
_POLL_SECONDS = 0.1
# Turns can outpace the store for as long as a load lasts.
MAX_UNSAVED = 1024
# Snapshots leave this much of the disk free: more than turns do, so that they give way first.
_RESERVE_BYTES = 256 << 20


class _Unsaved(NamedTuple):
    tokens: int
    due: float
    model: ServedModel
    session: Session
    refs: list[SnapshotRef]
    """The first that the engine still has is stored."""

    @property
    def place(self) -> tuple[str, bool]:
        """One from inside a tool loop waits beside the one that outlasts the loop."""
        return self.session.key, self.session.resume.lasts(self.refs[0])


class Saver:
    def __init__(self, database: Database, engine: EngineClient, budget: int) -> None:
        self._budget = budget
        self._database, self._engine = database, engine
        self._unsaved: dict[tuple[str, bool], _Unsaved] = {}

    def note(
        self, session: Session, model: ServedModel, tokens_read: int, refs: list[SnapshotRef]
    ) -> None:
        if not (self._budget and refs):
            return
        new = _Unsaved(tokens_read, time.monotonic() + _QUIET_SECONDS, model, session, refs)
        for earlier in self._waiting(session):
            if session.resume.lasts(refs[0]) or earlier.place == new.place:
                del self._unsaved[earlier.place]
                new = new._replace(tokens=new.tokens + earlier.tokens)
        self._queue(new._replace(due=0) if new.tokens >= _URGENT_TOKENS else new)

    def note_fork(self, parent: Session, fork: Session) -> None:
        for unsaved in self._waiting(parent):
            self._queue(unsaved._replace(session=replace(unsaved.session, key=fork.key)))

    def discard(self, session: Session) -> None:
        for unsaved in self._waiting(session):
            del self._unsaved[unsaved.place]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            while await self._save_one(due_by=time.monotonic()):
                pass

    async def flush(self) -> None:
        while await self._save_one(due_by=float("inf")):
            pass

    async def save_now(self, session: Session) -> None:
        for unsaved in self._waiting(session):
            await self._save(unsaved)

    async def store(
        self, session: Session, snapshot: Snapshot, pages: PageSource | None = None
    ) -> None:
        """If there is room. The log alone is enough, so a failure is only logged."""
        assert session.head
        with contextlib.suppress(ApiError):
            budget = await self.make_room()
            if pages:
                await save_with_pages(self._database, session, snapshot, pages, budget)
            else:
                await write_in_room(
                    self._database,
                    snapshots.put,
                    session.owner,
                    session.head,
                    snapshot,
                    budget,
                    None,
                    session.resume.lasting,
                )

    async def make_room(self) -> int:
        """Keep to the budget, or to less on a disk that is filling up; return that amount."""
        stored = await self._database.read(snapshots.total_bytes)
        budget = max(
            0, min(self._budget, stored + self._database.dialect.free_bytes - _RESERVE_BYTES)
        )
        while stored > budget and await self._database.write_alone(snapshots.drop_one, budget):
            pass
        return budget

    async def fetch(self, refs: list[SnapshotRef], model: ServedModel) -> Snapshot | None:
        for ref in refs:
            if ref.length and (found := await self._engine.fetch(model.index, ref.name)):
                return Snapshot(ref, *found)
        return None

    def pages_of(self, snapshot: Snapshot, model: ServedModel) -> PageSource | None:
        """Of one that was fetched."""

        async def fetch(first: int, count: int) -> bytearray | None:
            if self._engine.fingerprint(model.index) != snapshot.fingerprint:
                return None
            return await self._engine.fetch_pages(model.index, snapshot.ref.name, first, count)

        return PageSource(page_bytes_of(model.config), fetch) if model.config.kv else None

    def _waiting(self, session: Session) -> list[_Unsaved]:
        found = (self._unsaved.get((session.key, lasts)) for lasts in (True, False))
        return list(filter(None, found))

    def _queue(self, unsaved: _Unsaved) -> None:
        """Whoever has the most waiting gives way, with the one that has waited longest."""
        self._unsaved.pop(unsaved.place, None)
        self._unsaved[unsaved.place] = unsaved
        if len(self._unsaved) > MAX_UNSAVED:
            waiting = [unsaved.session for unsaved in self._unsaved.values()]
            ((owner, _),) = Counter(session.owner for session in waiting).most_common(1)
            self.discard(next(session for session in waiting if session.owner == owner))

    async def _save_one(self, due_by: float) -> bool:
        """The one whose loss would cost the most."""
        due = (unsaved for unsaved in self._unsaved.values() if unsaved.due <= due_by)
        if (unsaved := max(due, key=lambda unsaved: unsaved.tokens, default=None)) is None:
            return False
        await self._save(unsaved)
        return True

    async def _save(self, unsaved: _Unsaved) -> None:
        session = unsaved.session
        if session.head and (snapshot := await self.fetch(unsaved.refs, unsaved.model)):
            await self.store(session, snapshot, self.pages_of(snapshot, unsaved.model))
        # Only now, so that a flush redoes a save that was cancelled.
        if self._unsaved.get(unsaved.place) is unsaved:
            del self._unsaved[unsaved.place]
