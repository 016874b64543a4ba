"""Starts a generation from a session's state: the engine's copy, the store's, or the log."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from lwt_engine.messages import Origin
from lwt_engine.shared import chain
from lwt_server import limits
from lwt_server.engine_link.client import EngineClient
from lwt_server.errors import ApiError
from lwt_server.generation.generation import Generation
from lwt_server.generation.job import Context, Job
from lwt_server.store import transactions
from lwt_server.store.database import Database
from lwt_server.store.records import Session
from lwt_server.store.transactions import StartingPoint

# A turn that waits for a slot holds a state outside every budget, so only this many may.
_MAX_ENTERING = 32


class Resumer:
    def __init__(self, database: Database, engine: EngineClient) -> None:
        self._database, self._engine = database, engine
        self._entering: defaultdict[int, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _MAX_ENTERING)
        )

    async def resume(self, session: Session, job: Job, referrer: str) -> Generation:
        """Returns once the job has a slot. `referrer` is who its snapshots are kept for."""
        to_read = session.length + len(job.prompts[0].tokens)
        limits.check_window(to_read, job.model.config.max_context, "a session and its new prompt")
        limits.check_session(to_read + job.max_tokens)
        entering = self._entering[job.model.index]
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
        async for ref, packed_tokens, state in self._starting_points(session, job):
            view = None if state is None else memoryview(state)
            origin = Origin(ref.name, ref.length == 0, referrer, view)
            context = Context(origin, ref.length, chain.unpack(packed_tokens))
            resumed = replace(job, prompts=[replace(prompt, context=context)])
            generation = Generation(resumed, self._engine, session.owner)
            if await generation.is_admitted():
                return generation
        raise ApiError(503, "The engine was restarted; try again shortly.")

    async def _starting_points(self, session: Session, job: Job) -> AsyncIterator[StartingPoint]:
        """The cheapest first."""
        (prompt,) = job.prompts
        # A snapshot holds no logits, so the log's last token may have to be read again.
        needs_logits = prompt.scored or not prompt.tokens
        max_length = max(0, session.length - 1) if needs_logits else session.length
        for ref in session.resume.snapshots:
            if ref.length <= max_length:
                yield StartingPoint(ref, session.resume.tokens_after(ref))
        fingerprint = self._engine.fingerprint(job.model.index)
        stored = await self._database.read(
            transactions.starting_point, session, fingerprint, max_length
        )
        if self._engine.fingerprint(job.model.index) == fingerprint:
            yield stored
