"""Creating, forking, reading and deleting sessions."""

import asyncio
import contextlib
from typing import Literal, NamedTuple

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import Catalog, ServedModel
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.sessions import pages
from lwt_server.sessions.claims import Claims
from lwt_server.sessions.models import SessionModels
from lwt_server.sessions.saver import Saver
from lwt_server.store import log, snapshots, transactions
from lwt_server.store.database import Database
from lwt_server.store.records import (
    Kind,
    ResumeInfo,
    Session,
    SnapshotRef,
    new_key,
)

_STATUS_SECONDS = 1


class StoreStatus(NamedTuple):
    state: Literal["ok", "full", "unavailable"]
    snapshot_bytes: int | None


class Sessions:
    def __init__(
        self, database: Database, catalog: Catalog, engine: EngineClient, disk_budget: int
    ) -> None:
        self.database, self.engine, self.catalog = database, engine, catalog
        self.saver = Saver(database, engine, disk_budget)
        self.claims = Claims(database)
        self.models = SessionModels(database, catalog, engine)
        self.has_new_responses = False
        """Since the sweeper last looked."""
        self._needs_scrub = False

    async def store_status(self) -> StoreStatus:
        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                size = await self.database.read(snapshots.total_bytes)
        except (ApiError, TimeoutError):
            return StoreStatus("unavailable", None)
        if self.database.dialect.is_full:
            return StoreStatus("full", size)
        return StoreStatus("unavailable" if self.database.is_failing else "ok", size)

    def model_of(self, session: Session) -> ServedModel:
        if (model := self.models.served_for(session)) is None:
            raise self.models.refusal(session)
        return model

    async def create(
        self, owner: str, session_id: str | None, model: ServedModel, salt: str
    ) -> Session:
        session = empty_session(owner, session_id, model, chain.seed(owner, salt))
        await self.database.write(log.create, session)
        return session

    async def fork(
        self, owner: str, parent_id: str, session_id: str | None, may_move: bool
    ) -> Session:
        """One that `may_move` to another replica finds its snapshot in the store."""
        parent, child = await self.database.write(
            transactions.fork, owner, parent_id, session_id or _new_id()
        )
        if may_move:
            await self.saver.save_now(parent)
        self.pin(child)
        self.saver.note_fork(parent, child)
        return child

    async def delete(self, owner: str, session_id: str, kind: Kind = "session") -> None:
        self.forget(await self.database.write_alone(transactions.delete, owner, session_id, kind))
        await self.scrub()

    def pin(self, session: Session) -> None:
        self.engine.pin(session.key, [ref.name for ref in session.resume.refs])

    def forget(self, session: Session) -> None:
        """What a deleted session leaves behind."""
        self._needs_scrub = True
        self.saver.discard(session)
        self.engine.forget(session.key)
        if session.kind == "session" and (claim := self.claims.drop(session)):
            claim.ended.add_done_callback(lambda _: self.engine.forget(session.key))

    async def text(self, owner: str, session_id: str, last: int) -> tuple[str, int]:
        """Of the log's `last` tokens, and how many come before those."""
        session, packed = await self.database.read(
            transactions.find_with_tokens, owner, session_id, last
        )
        tokens = chain.unpack(packed)
        spellings = (await self.models.token_texts(session)).spellings
        spelled = b"".join(spellings[token] for token in tokens)
        return spelled.decode(errors="replace"), session.length - len(tokens)

    async def scrub(self) -> None:
        """What deletions have left. If the store is busy or away, the sweeper tries again."""
        if not self._needs_scrub:
            return
        self._needs_scrub = is_done = False
        try:
            with contextlib.suppress(ApiError):
                await pages.collect(self.database)
                is_done = await self.database.scrub()
        finally:
            self._needs_scrub |= not is_done


def _new_id() -> str:
    return f"sess_{new_key()}"


def empty_session(owner: str, session_id: str | None, model: ServedModel, seed: bytes) -> Session:
    return Session(
        owner=owner,
        id=session_id or _new_id(),
        model=model.name,
        tokenizer=model.vocabulary.fingerprint,
        seed=seed,
        resume=ResumeInfo([SnapshotRef(0, seed)]),
    )
