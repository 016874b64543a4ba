"""A session's turn: resume its state, generate, and commit before the last delta is let out."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from sqlalchemy import Connection

from lwt_engine.messages import Origin
from lwt_engine.shared import chain
from lwt_server import limits
from lwt_server.catalog.catalog import ServedModel
from lwt_server.errors import ApiError
from lwt_server.generation.deltas import Delta, Usage, join
from lwt_server.generation.generation import Generation
from lwt_server.generation.job import Context, Job, Reply
from lwt_server.sessions.sessions import Claim, Sessions
from lwt_server.store import log, snapshots
from lwt_server.store.records import Idempotency, ResumeInfo, Session, SnapshotRef, StoredReply

# A turn that waits for a slot holds a state outside every budget, so only this many may.
_MAX_ENTERING = 32
# A client that drops a stream may send its next turn before the last has been cleared away.
_UNWINDING_SECONDS = 0.2

TurnJob = Callable[[Session, ServedModel], Awaitable[Job]]


class Turns:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._entering: defaultdict[int, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, _MAX_ENTERING)
        )

    async def begin(
        self, owner: str, session_id: str, idempotency: Idempotency | None, make_job: TurnJob
    ) -> Reply:
        def read(connection: Connection) -> tuple[Session, StoredReply | None]:
            session = log.find(connection, owner, session_id)
            return session, idempotency and log.find_reply(connection, session, idempotency.key)

        claims, place = self._sessions.claims, (owner, session_id)
        if other := claims.get(place):
            await asyncio.wait([other.ended], timeout=_UNWINDING_SECONDS)
            if place in claims or not other.ended.done() or other.ended.result():
                session, stored = await self._sessions.database.read(read)
                if stored and idempotency:
                    return self._replay(session, stored, idempotency)
                is_retry = idempotency is not None and other.idempotency == idempotency
                message = "Another turn of this session is in progress."
                raise ApiError(409, message, "session", "session_busy", retry=is_retry)

        def end(committed: bool) -> None:
            claim.ended.set_result(committed)
            if claims.get(place) is claim:
                del claims[place]

        claim = claims[place] = Claim(idempotency, asyncio.get_running_loop().create_future())
        try:
            session, stored = await self._sessions.database.read(read)
            if not (stored and idempotency):
                job = await make_job(session, self._sessions.model_of(session))
                generation = await self.resume(session, job, session.key)
                return Turn(self._sessions, session, generation, idempotency, end)
            replay = self._replay(session, stored, idempotency)
        except BaseException:
            end(False)
            raise
        end(False)
        return replay

    def _replay(self, session: Session, stored: StoredReply, idempotency: Idempotency) -> Reply:
        if stored.request != idempotency.request:
            message = "This Idempotency-Key was used for another request in this session."
            raise ApiError(400, message, code="idempotency_key_reused")
        model = self._sessions.model_of(session)
        return Replay(stored.id, stored.created, model, stored.usage, stored.deltas)

    async def resume(self, session: Session, job: Job, referrer: str) -> Generation:
        to_read = session.length + len(job.prompts[0].tokens)
        limits.check_window(to_read, job.model.config.max_context, "a session and its new prompt")
        limits.check_session(to_read + job.max_tokens)
        engine, entering = self._sessions.engine, self._entering[job.model.index]
        engine.held_back += 1
        try:
            await entering.acquire()
        finally:
            engine.held_back -= 1
        try:
            return await self._enter(session, job, referrer)
        finally:
            entering.release()

    async def _enter(self, session: Session, job: Job, referrer: str) -> Generation:
        """From the engine's snapshots, or else the store's, or else the start of the log."""
        (prompt,), engine = job.prompts, self._sessions.engine
        # A snapshot holds no logits, so one token of the log may have to be read again.
        limit = session.length - (prompt.scored or not prompt.tokens)

        async def enter(
            point: SnapshotRef, tokens: bytes, state: bytes | bytearray | None = None
        ) -> Generation | None:
            view = None if state is None else memoryview(state)
            origin = Origin(point.name, point.length == 0, referrer, view)
            context = Context(origin, point.length, chain.unpack(tokens))
            generation = Generation(
                replace(job, prompts=[replace(prompt, context=context)]), engine
            )
            return generation if await generation.is_admitted() else None

        for point in session.resume.points:
            fits = point.length <= limit or point.length == 0
            if fits and (generation := await enter(point, session.resume.tokens_after(point))):
                return generation

        def read(connection: Connection) -> tuple[SnapshotRef, bytes, bytes | bytearray | None]:
            snapshot = snapshots.latest(connection, session, fingerprint)
            if snapshot is None or snapshot.point.length > limit:
                return SnapshotRef(0, session.seed), log.tokens_from(connection, session, 0), None
            tokens = log.tokens_from(connection, session, snapshot.point.length)
            return snapshot.point, tokens, snapshot.state

        fingerprint = engine.fingerprint(job.model.index)
        start = await self._sessions.database.read(read)
        if engine.fingerprint(job.model.index) == fingerprint and (
            generation := await enter(*start)
        ):
            return generation
        raise ApiError(503, "The engine was restarted; try again shortly.")


class Turn:
    def __init__(
        self,
        sessions: Sessions,
        session: Session,
        generation: Generation,
        idempotency: Idempotency | None,
        on_end: Callable[[bool], None] = lambda committed: None,
    ) -> None:
        self.id, self.created, self.model = generation.id, generation.created, generation.model
        self._sessions, self._session = sessions, session
        self._generation, self._idempotency = generation, idempotency
        self._on_end = on_end
        self._is_ending = False

    @property
    def usage(self) -> Usage:
        return self._generation.usage

    async def stream(self) -> AsyncIterator[list[Delta]]:
        kept: list[Delta] = []
        async for deltas in self._generation.stream():
            if self._idempotency:
                kept += deltas
            if deltas[-1].finish:
                self._is_ending = True
                # A disconnect cannot stop a commit, so it must not end the turn before one does.
                if error := await asyncio.shield(self._commit(kept)):
                    raise error
            yield deltas

    def close(self) -> None:
        self._generation.close()
        if not self._is_ending:
            self._is_ending = True
            self._on_end(False)

    async def _commit(self, deltas: list[Delta]) -> ApiError | None:
        """Its error is returned, since nobody may be left to catch it."""

        def write(connection: Connection) -> None:
            if after.kind == "response":
                log.create(connection, self._session)
            log.append(connection, self._session, after, tokens, bool(self._idempotency))
            if self._idempotency:
                key, request = self._idempotency
                reply = StoredReply(request, self.id, self.created, join(deltas), self.usage)
                log.add_reply(connection, after, key, reply)

        try:
            tokens, resume = self._outcome()
            after = self._session.after_turn(tokens, resume)
            await self._sessions.database.write(write)
        except BaseException as error:
            self._on_end(False)
            if isinstance(error, ApiError):
                return error
            raise
        self._on_end(True)
        self._sessions.pin(after)
        usage = self.usage
        tokens_read = usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens
        self._sessions.saver.note(after, self.model.index, tokens_read)
        return None

    def _outcome(self) -> tuple[bytes, ResumeInfo]:
        """The tokens to log, and where in the log the engine has left snapshots."""
        (choice,) = self._generation.choices
        prompt, context = choice.prompt, choice.prompt.context
        assert context.origin is not None
        origin, given, shown = context.origin.name, context.tokens + prompt.tokens, choice.shown()

        def point(tokens: list[int]) -> SnapshotRef:
            return SnapshotRef(
                context.skipped + len(tokens), chain.extend(origin, chain.pack(tokens))
            )

        points, read = [point(given[:-1])], choice.sampled[:-1]
        if choice.sampled and choice.ran_to_its_end and shown[: len(read)] == read:
            points.insert(0, point(given + read))
        return chain.pack(prompt.tokens + shown), ResumeInfo(points, chain.pack(given[-1:] + shown))


@dataclass(frozen=True)
class Replay:
    """A stored turn, given again."""

    id: str
    created: int
    model: ServedModel
    usage: Usage
    _deltas: list[Delta]

    async def stream(self) -> AsyncIterator[list[Delta]]:
        yield self._deltas

    def close(self) -> None:
        pass
