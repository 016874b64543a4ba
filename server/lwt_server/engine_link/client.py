"""Runs the engine's process, and routes its updates to the requests that wait for them."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import Counter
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
from lwt_server.errors import ApiError
from lwt_server.options import Options

logger = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 4
_SHUTTING_DOWN = "The server is shutting down."

Inbox = asyncio.Queue[Update]
request_ids = itertools.count()


def failure_of(update: Update) -> ApiError:
    status = {"request": 400, "model": 500}.get(update.fault or "", 503)
    return ApiError(status, update.error or "")


@dataclass(slots=True)
class _Pending:
    inbox: Inbox
    tokens: int
    """What it counts against the queue's limit."""
    since: float = field(default_factory=time.perf_counter)
    next_wait: Histogram = metrics.FIRST_TOKEN


class EngineClient:
    def __init__(self, launcher: Launcher) -> None:
        self._state: Literal["loading", "ok", "restarting", "stopping"] = "loading"
        self.is_draining = False
        self.held_back = 0
        """Turns that wait to enter the engine's own queue."""
        self._admitting = Counter[object]()
        self.loaded: wire.Loaded | None = None
        self.running, self.waiting, self.cached = 0, 0, NO_SNAPSHOTS
        self.launcher = launcher
        self._pending: dict[int, _Pending] = {}

    @classmethod
    def of(cls, models: Collection[ServedModel], options: Options) -> "EngineClient":
        load = wire.Load(
            folders=[str(model.folder) for model in models],
            ends=[sorted(model.vocabulary.ends) for model in models],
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
        tokens = body_bytes // _BYTES_PER_TOKEN
        limits.check_queue(
            len(self._pending) + len(self._admitting) + 1, self._admitting.total() + tokens
        )
        self._admitting[place := object()] = tokens
        try:
            yield
        finally:
            del self._admitting[place]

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
                while isinstance(report := await self._process.receive(), wire.Stepped):
                    self.running, self.waiting = report.running, report.waiting
                    self.cached = report.cached
                    for size in report.batch_sizes:
                        metrics.BATCH_SIZE.observe(size)
                    self._deliver(report.updates)
                self._state = "restarting"
                self._fail_all("The engine died; it is being restarted.")
            ending = await self._process.ending()
            logger.error("%s Restarting it.", ending)
            self.launcher.distrust(loaded.compute_path, ending)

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
        # A session's log can be longer than a request, and must still get its turn.
        sizes = (
            min(len(r.prompt), limits.MAX_PROMPT_TOKENS) + len(r.sampling.logit_bias)
            for r in requests
        )
        new = {r.id: _Pending(inbox, size) for r, size in zip(requests, sizes, strict=True)}
        queue = [*self._pending.values(), *new.values()]
        limits.check_queue(len(queue), sum(pending.tokens for pending in queue))
        self._pending |= new
        self._process.send(wire.Submit(model, requests, traced))

    def abort(self, ids: Iterable[int]) -> None:
        """Never waits, so it is safe in a cancelled task."""
        if unfinished := [request_id for request_id in ids if self._pending.pop(request_id, None)]:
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

    async def fetch(self, model: int, name: bytes) -> tuple[str, bytearray] | None:
        """A snapshot that the engine has, after the fingerprint of the weights that made it."""
        fingerprint = self.fingerprint(model)
        state = await self._process.fetch(wire.Fetch(model, name))
        return None if state is None else (fingerprint, state)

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
                    del self._pending[update.id]

    def _fail_all(self, message: str) -> None:
        self.running, self.waiting, self.cached = 0, 0, NO_SNAPSHOTS
        self._deliver([Update(request_id, error=message) for request_id in self._pending])
