"""Runs the engine's process, and routes its updates to the requests that wait for them."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from prometheus_client import Histogram

from lwt_engine.messages import Request, Update
from lwt_engine.shared import wire
from lwt_engine.shared.settings import NO_SNAPSHOTS, Budgets
from lwt_server import limits, metrics
from lwt_server.catalog.catalog import ServedModel
from lwt_server.engine_link.process import Launcher
from lwt_server.engine_link.queue_room import Place, QueueRoom
from lwt_server.errors import ApiError
from lwt_server.options import Options

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4
# An engine that misses this many heartbeats is replaced.
MAX_SILENT_BEATS = 25
_SHUTTING_DOWN = "The server is shutting down."

Inbox = asyncio.Queue[Update]
request_ids = itertools.count()


def failure_of(update: Update) -> ApiError:
    status = {"request": 400, "model": 500}.get(update.fault or "", 503)
    return ApiError(status, update.error or "")


@dataclass(slots=True)
class _Pending:
    inbox: Inbox
    place: Place
    since: float = field(default_factory=time.perf_counter)
    next_wait: Histogram = metrics.FIRST_TOKEN


class EngineClient:
    def __init__(self, launcher: Launcher) -> None:
        self._state: Literal["loading", "ok", "restarting", "stopping"] = "loading"
        self.is_draining = False
        self.held_back = 0
        """Turns that wait to enter the engine's own queue."""
        self._queue, self._preparing = QueueRoom(), QueueRoom()
        self._silent_beats = 0
        self.loaded: wire.Loaded | None = None
        self.running, self.waiting, self.cached = 0, 0, NO_SNAPSHOTS
        self.launcher = launcher
        self._pending: dict[int, _Pending] = {}

    @classmethod
    def of(cls, models: Collection[ServedModel], options: Options) -> "EngineClient":
        load = wire.Load(
            models=[
                wire.ModelToLoad(str(m.folder), sorted(m.vocabulary.ends), m.vocabulary.num_ids)
                for m in models
            ],
            device=options.device,
            pool_bytes=options.pool_memory,
            slots=options.slots,
            threads=options.threads,
            cache=Budgets(options.cache_memory, options.cache_gpu),
            weight_format=options.weights,
        )
        return cls(Launcher(load, options.graphs))

    @property
    def status(self) -> str:
        return "draining" if self.is_draining and self._state == "ok" else self._state

    @contextlib.contextmanager
    def admitting(self, owner: str, body_bytes: int) -> Iterator[None]:
        """A place in the queue while a new request is prepared. It may submit even in a drain."""
        if self.status != "ok":
            raise self._unavailable()
        place = Place(owner, tokens=body_bytes // _BYTES_PER_TOKEN)
        self._preparing.check([place])
        self._queue.check([Place(owner, tokens=0)] * (self._preparing.sequences_of(owner) + 1))
        self._preparing.enter(place)
        try:
            yield
        finally:
            self._preparing.leave(place)

    async def started(self) -> asyncio.Task[None]:
        """Wait for an engine. The task keeps one running, and raises if one cannot start."""
        ready = asyncio.get_running_loop().create_future()
        supervisor = asyncio.create_task(self._supervise(ready))
        try:
            await asyncio.wait([supervisor, ready], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not ready.done():
                supervisor.cancel()
                await supervisor
        return supervisor

    async def _supervise(self, ready: asyncio.Future[None]) -> None:
        while True:
            async with self.launcher.start() as (self._process, loaded):
                self._state, self.loaded = "ok", loaded
                if ready.done():
                    logger.info("The engine is running again (%s).", loaded.summary)
                else:
                    ready.set_result(None)
                await self._listen()
                self._state = "restarting"
                self._fail_all("The engine died; it is being restarted.")
            ending = await self._process.ending()
            logger.error("%s Restarting it.", ending)
            self.launcher.distrust(loaded.compute_path, ending)

    async def _listen(self) -> None:
        """Until the engine dies, or hangs and is killed."""
        watchdog = asyncio.create_task(self._kill_when_silent())
        try:
            while report := await self._process.receive():
                self._silent_beats = 0
                if isinstance(report, wire.Stepped):
                    self.running, self.waiting = report.running, report.waiting
                    self.cached = report.cached
                    for size in report.batch_sizes:
                        metrics.BATCH_SIZE.observe(size)
                    self._deliver(report.updates)
        finally:
            watchdog.cancel()

    async def _kill_when_silent(self) -> None:
        """It counts beats and not seconds, since this process may have been stopped too."""
        self._silent_beats = 0
        while self._silent_beats < MAX_SILENT_BEATS:
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
            self._silent_beats += 1
        logger.error("The engine has stopped answering.")
        self._process.kill()

    def check_running(self) -> None:
        if self._state == "stopping":
            raise ApiError(503, _SHUTTING_DOWN)

    def stop(self) -> None:
        self._state = "stopping"
        self._fail_all(_SHUTTING_DOWN)

    def submit(
        self, model: int, requests: list[Request], inbox: Inbox, traced: bool = False
    ) -> None:
        """Each request's updates reach `inbox`, up to one with `finish` or `error`."""
        if self._state != "ok":
            raise self._unavailable()
        places = [Place(request.owner, _queued_tokens(request)) for request in requests]
        # One that is sent again was admitted long ago.
        if requests[0].output is None:
            self._queue.check(places)
        for request, place in zip(requests, places, strict=True):
            self._queue.enter(place)
            self._pending[request.id] = _Pending(inbox, place)
        self._process.send(wire.Submit(model, requests, traced))

    def abort(self, ids: Iterable[int]) -> None:
        """Never waits, so it is safe in a cancelled task."""
        if unfinished := [request_id for request_id in ids if request_id in self._pending]:
            for request_id in unfinished:
                self._queue.leave(self._pending.pop(request_id).place)
            self._process.send(wire.Abort(unfinished))

    def pin(self, referrer: str, names: list[bytes]) -> None:
        if self._state == "ok":
            self._process.send(wire.Pin(referrer, names))

    def forget(self, referrer: str) -> None:
        if self._state == "ok":
            self._process.send(wire.Forget(referrer))

    def fingerprint(self, model: int) -> str:
        """Of the weights that are loaded, which a restart may change."""
        if self.loaded is None:
            raise self._unavailable()
        return self.loaded.fingerprints[model]

    def max_context(self, model: ServedModel) -> int | None:
        """Its window, or less if the engine's pages hold less."""
        return self.loaded.max_contexts[model.index] if self.loaded else model.config.max_context

    async def fetch(self, model: int, name: bytes) -> tuple[str, bytearray] | None:
        """A snapshot's state, if the engine has it, after the fingerprint of its weights."""
        fingerprint = self.fingerprint(model)
        state = await self._process.fetch(wire.Fetch(model, name))
        return None if state is None else (fingerprint, state)

    async def fetch_pages(
        self, model: int, name: bytes, first: int, count: int
    ) -> bytearray | None:
        return await self._process.fetch(wire.Fetch(model, name, (first, count)))

    async def fill(self, model: int, request_id: int, pages: bytes) -> None:
        """For a request that `wants_pages`."""
        if request_id in self._pending:
            self._process.send(wire.Fill(model, request_id, memoryview(pages)))
            await self._process.drain()

    def _unavailable(self) -> ApiError:
        return ApiError(503, f"The server is {self.status}; try again shortly.")

    def _deliver(self, updates: list[Update]) -> None:
        now = time.perf_counter()
        for update in updates:
            if pending := self._pending.get(update.id):
                if update.token is not None:
                    pending.next_wait.observe(now - pending.since)
                    pending.since, pending.next_wait = now, metrics.BETWEEN_TOKENS
                pending.inbox.put_nowait(update)
                if update.finish or update.error:
                    self._queue.leave(self._pending.pop(update.id).place)

    def _fail_all(self, message: str) -> None:
        self.running, self.waiting, self.cached = 0, 0, NO_SNAPSHOTS
        self._deliver([Update(request_id, error=message) for request_id in self._pending])


def _queued_tokens(request: Request) -> int:
    """A session's log can be longer than a request may be, and must still get its turn."""
    return min(len(request.prompt), limits.MAX_PROMPT_TOKENS) + len(request.sampling.logit_bias)
