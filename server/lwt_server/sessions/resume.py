"""Starts a generation from a session's state: the engine's copy, the store's, or the log."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from functools import partial

from msgspec import structs

from lwt_engine.messages import Origin
from lwt_engine.shared import chain
from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.generation.generation import Generation
from lwt_server.generation.job import Context, Job
from lwt_server.sessions.pages import page_bytes_of, read_pages
from lwt_server.store import log, transactions
from lwt_server.store.database import Database
from lwt_server.store.records import Session
from lwt_server.store.transactions import StartingPoint

# A turn that waits for a slot holds a state outside every budget, so only this many of each
# owner's may.
_MAX_ENTERING = 32
_RESTARTED = "The engine was restarted; try again shortly."


class Resumer:
    def __init__(self, database: Database, engine: EngineClient) -> None:
        self._database, self._engine = database, engine
        self._entering: defaultdict[tuple[int, str], asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _MAX_ENTERING)
        )

    async def resume(self, session: Session, job: Job, referrer: str) -> Generation:
        """Returns once the job has a slot. `referrer` is who its snapshots are kept for."""
        to_read = session.length + len(job.prompts[0].tokens)
        limits.check_window(
            to_read, self._engine.max_context(job.model), "a session and its new prompt"
        )
        limits.check_session(to_read + job.max_tokens)
        entering = self._entering[job.model.index, session.owner]
        self._engine.held_back += 1
        try:
            await entering.acquire()
        finally:
            self._engine.held_back -= 1
        try:
            return await self._enter(session, job, referrer)
        finally:
            entering.release()

    async def _enter(self, session: Session, job: Job, referrer: str) -> Generation:
        (prompt,) = job.prompts
        # A snapshot holds no logits, so the log's last token may have to be read again.
        needs_logits = prompt.scored or not prompt.tokens
        max_length = max(0, session.length - 1) if needs_logits else session.length
        reload = partial(self._stored_context, session, job.model, max_length, referrer)

        async def attempt(context: Context) -> Generation | None:
            resumed = replace(job, prompts=[replace(prompt, context=context)])
            generation = await Generation.start(resumed, self._engine, session.owner, reload)
            return generation if await generation.is_admitted() else None

        for ref in session.resume.snapshots:
            start = StartingPoint(ref, session.resume.tokens_after(ref))
            if ref.length <= max_length and (
                generation := await attempt(_context(start, referrer))
            ):
                return generation
        stored = None
        for ref in session.resume.earlier:
            if not (stored.skipped if stored else 0) <= ref.length <= max_length:
                continue
            tokens = await self._database.read(log.tokens_from, session, ref.length)
            if generation := await attempt(_context(StartingPoint(ref, tokens), referrer)):
                return generation
            stored = stored or await reload()
        if generation := await attempt(stored or await reload()):
            return generation
        raise ApiError(503, _RESTARTED)

    async def _stored_context(
        self, session: Session, model: ServedModel, max_length: int, referrer: str
    ) -> Context:
        fingerprint = self._engine.fingerprint(model.index)
        start = await self._database.read(
            transactions.starting_point, session, fingerprint, max_length
        )
        if self._engine.fingerprint(model.index) != fingerprint:
            raise ApiError(503, _RESTARTED)
        context, page_bytes = _context(start, referrer), page_bytes_of(model.config)
        if start.snapshot and page_bytes:
            without_state = structs.replace(start.snapshot, state=b"")
            reader = partial(read_pages, self._database, without_state, page_bytes)
            return replace(context, read_pages=reader)
        return context


def _context(start: StartingPoint, referrer: str) -> Context:
    origin = Origin(start.ref.name, start.ref.length == 0, referrer, start.state)
    return Context(origin, start.ref.length, chain.unpack(start.packed_tokens))
