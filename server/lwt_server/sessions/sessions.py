"""Creating, forking, moving and deleting sessions."""

import asyncio
import contextlib
import itertools
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from sqlalchemy import Connection

from lwt_engine.shared import chain
from lwt_server.catalog.catalog import Catalog, ServedModel
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.sessions.export_format import Export, Header
from lwt_server.sessions.saver import Saver
from lwt_server.store import log, snapshots
from lwt_server.store.database import Database
from lwt_server.store.records import (
    Idempotency,
    Kind,
    ResumeInfo,
    Session,
    Snapshot,
    SnapshotRef,
    new_key,
    now,
)

_SWEEP_SECONDS = 3600
_FLUSH_SECONDS = 15
_STATUS_SECONDS = 1


class Claim(NamedTuple):
    """A turn in progress."""

    idempotency: Idempotency | None
    ended: asyncio.Future[bool]
    """With whether it was committed."""


class Sessions:
    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        engine: EngineClient,
        disk_budget: int,
        response_budget: int,
    ) -> None:
        self.database, self.engine, self._catalog = database, engine, catalog
        self.saver = Saver(database, engine, disk_budget)
        self.claims: dict[tuple[str, str], Claim] = {}
        """By owner and id."""
        self._needs_scrub = False
        self._tasks: list[asyncio.Task[None]] = []
        self._response_budget, self.response_bytes_added = response_budget, 0

    def start(self) -> None:
        self._tasks = [asyncio.create_task(work) for work in (self.saver.run(), self._sweep())]

    async def stop(self) -> None:
        """While the engine still runs, so that its snapshots can be stored."""
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.saver.flush(), _FLUSH_SECONDS)

    async def stored_bytes(self) -> int | None:
        """Of snapshots; None if the store is away."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_STATUS_SECONDS):
                return await self.database.read(snapshots.total_bytes)
        return None

    def model_of(self, session: Session) -> ServedModel:
        if (model := self._catalog.models.get(session.model)) is None:
            message = f"This session's model, {session.model}, is not being served."
            raise ApiError(404, message, "model", "model_not_found")
        if model.vocabulary.fingerprint != session.tokenizer:
            message = (
                f"This session was made with another tokenizer than {model.name} has now, so its "
                "tokens would mean other text. Serve the model that it was made with."
            )
            raise ApiError(409, message, "session", "tokenizer_changed")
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

        def fork(connection: Connection) -> tuple[Session, Session]:
            parent = log.find(connection, owner, parent_id)
            times = {"created_at": now(), "updated_at": now()}
            child = replace(parent, key=new_key(), id=session_id or _new_id(), **times)
            log.create(connection, child)
            return parent, child

        parent, child = await self.database.write(fork)
        if may_move:
            await self.saver.save_now(parent)
        self.pin(child)
        self.saver.note_fork(parent, child)
        return child

    async def delete(self, owner: str, session_id: str, kind: Kind = "session") -> None:
        def delete(connection: Connection) -> Session:
            log.delete(connection, session := log.find(connection, owner, session_id, kind))
            return session

        self._forget(await self.database.write_alone(delete))
        await self._scrub()

    def pin(self, session: Session) -> None:
        self.engine.pin(session.key, [point.name for point in session.resume.points])

    def _forget(self, session: Session) -> None:
        """What a deleted session leaves behind."""
        self._needs_scrub = True
        self.saver.discard(session)
        self.engine.forget(session.key)
        if session.kind == "session" and (
            claim := self.claims.pop((session.owner, session.id), None)
        ):
            claim.ended.add_done_callback(lambda _: self.engine.forget(session.key))

    async def text(self, owner: str, session_id: str, last: int) -> tuple[str, int]:
        """Of the log's `last` tokens, and how many come before those."""

        def read(connection: Connection) -> tuple[Session, int, bytes]:
            session = log.find(connection, owner, session_id)
            skipped = max(0, session.length - last)
            return session, skipped, log.tokens_from(connection, session, skipped)

        session, skipped, tokens = await self.database.read(read)
        spelled = self.model_of(session).vocabulary.spell(chain.unpack(tokens))
        return spelled.decode(errors="replace"), skipped

    async def export(self, owner: str, session_id: str, with_state: bool) -> Export:
        """The log can always be had, even when the session's model is gone."""

        def read(connection: Connection) -> tuple[Session, bytes]:
            session = log.find(connection, owner, session_id)
            return session, log.tokens_from(connection, session, 0)

        session, tokens = await self.database.read(read)
        header = Header(session.model, session.tokenizer, session.turn)
        model = self._catalog.models.get(session.model)
        if with_state and model and model.vocabulary.fingerprint == session.tokenizer:
            fingerprint = self.engine.fingerprint(model.index)
            snapshot = await self.saver.fetch(session, model.index) or await self.database.read(
                snapshots.latest, session, fingerprint
            )
            if snapshot:
                header = replace(
                    header, weights=snapshot.fingerprint, consumed=snapshot.point.length
                )
                state = np.frombuffer(snapshot.state, "<f4").reshape(model.config.state_shape)
                return Export(header, tokens, state)
        return Export(header, tokens, None)

    async def import_(
        self, owner: str, session_id: str | None, model_name: str | None, export: Export
    ) -> Session:
        model = self._model_for(export.header, model_name)
        fingerprint = self.engine.fingerprint(model.index)
        export.check(model.config, model.vocabulary.fingerprint, fingerprint)
        # Nothing proves that the state follows from the tokens, so it gets a chain of its own.
        empty = empty_session(owner, session_id, model, chain.seed(owner, import_id=new_key()))
        tokens = export.packed_tokens
        # No point: the first turn finds the stored snapshot, or else reads the log.
        session = replace(empty.after_turn(tokens, ResumeInfo([])), turn=export.header.turn)

        def create(connection: Connection) -> None:
            log.create(connection, empty)
            log.append(connection, empty, session, tokens)

        await self.database.write(create)
        if export.state is not None and session.head:
            length = export.header.consumed
            point = SnapshotRef(
                length, chain.extend(empty.seed, tokens[: length * chain.TOKEN_BYTES])
            )
            await self.saver.store(
                session.head, Snapshot(point, fingerprint, export.state.tobytes())
            )
        return session

    def _model_for(self, header: Header, name: str | None) -> ServedModel:
        """Unless told, the one with the same weights, whatever it is called here."""
        same = [
            m
            for m in self._catalog.models.values()
            if self.engine.fingerprint(m.index) == header.weights
        ]
        if name is None and same and header.model not in (model.name for model in same):
            return same[0]
        return self._catalog.find(header.model if name is None else name)

    async def _sweep(self) -> None:
        for tick in itertools.count():
            if tick % _SWEEP_SECONDS == 0 or self.response_bytes_added > self._response_budget / 10:
                self.response_bytes_added = 0
                with contextlib.suppress(ApiError):
                    await self._expire()
                    await self.saver.make_room()
            await self._scrub()
            await asyncio.sleep(1)

    async def _expire(self) -> None:
        """A transaction for each, so that turns get in between."""
        while expired := await self.database.read(log.expired, self._response_budget, 10_000):
            for session in expired:
                await self.database.write_alone(log.delete, session)
                self._forget(session)

    async def _scrub(self) -> None:
        """While another process reads the store this fails, and is tried again."""
        if self._needs_scrub:
            self._needs_scrub = False
            if not await self.database.scrub():
                self._needs_scrub = True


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
