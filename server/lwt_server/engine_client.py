"""Runs the engine's process, and routes its updates to the requests that wait for them."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Literal, NamedTuple

from lwt_engine import wire
from lwt_engine.errors import EngineError, ModelError
from lwt_engine.messages import Request, Update
from lwt_server.errors import ApiError
from lwt_server.limits import MOST_QUEUED_SEQUENCES, MOST_QUEUED_TOKENS

logger = logging.getLogger(__name__)

# Defaults, which the user's environment overrides.
_ENGINE_ENVIRONMENT = {
    # Threads that spin between steps would take the processor from the HTTP process.
    "OMP_WAIT_POLICY": "passive",
    # Huge pages for weights and states.
    "THP_MEM_ALLOC_ENABLE": "1",
}

Inbox = asyncio.Queue[Update]


class _Pending(NamedTuple):
    inbox: Inbox
    tokens: int
    """What it counts against the queue's limit."""


class EngineClient:
    def __init__(self, load: wire.Load) -> None:
        self.status: Literal["loading", "ok", "restarting", "stopping"] = "loading"
        self.device: str | None = None
        self.running = self.waiting = 0
        self._load = load
        self._pending: dict[int, _Pending] = {}

    async def supervise(self, on_ready: Callable[[], None]) -> None:
        """Keep an engine running until cancelled. Raises if one cannot start."""
        while True:
            async with self._spawn() as reader:
                await self._load_models(reader)
                on_ready()
                while isinstance(report := await _receive(reader), wire.Stepped):
                    self.running, self.waiting = report.running, report.waiting
                    self._deliver(report.updates)
                self.status = "restarting"
                self._fail_all("The engine died; it is being restarted.")
            logger.error("The engine died (exit status %s); restarting.", self._process.returncode)

    def stop(self) -> None:
        self.status = "stopping"
        self._fail_all("The server is shutting down.")

    def submit(self, model: int, requests: list[Request], inbox: Inbox) -> None:
        """Each request's updates reach `inbox`, up to one with `finish` or `error`."""
        if self.status != "ok":
            raise ApiError(503, f"The engine is {self.status}; try again shortly.")
        new = {r.id: _Pending(inbox, len(r.prompt) + len(r.sampling.logit_bias)) for r in requests}
        queue = [*self._pending.values(), *new.values()]
        if len(queue) > MOST_QUEUED_SEQUENCES or sum(p.tokens for p in queue) > MOST_QUEUED_TOKENS:
            raise ApiError(429, "The queue is full; try again shortly.", code="rate_limit_exceeded")
        self._pending |= new
        self._send(wire.Submit(model, requests))

    def abort(self, ids: Iterable[int]) -> None:
        """Never waits, so it is safe in a cancelled task."""
        if unfinished := [request_id for request_id in ids if self._pending.pop(request_id, None)]:
            self._send(wire.Abort(unfinished))

    @contextlib.asynccontextmanager
    async def _spawn(self) -> AsyncIterator[asyncio.StreamReader]:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "lwt_engine.worker", str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                env=_ENGINE_ENVIRONMENT | dict(os.environ),
                # Ctrl-C is for the server, which then ends the engine.
                start_new_session=True,
            )
        reader, self._writer = await asyncio.open_connection(sock=ours)
        try:
            yield reader
        finally:
            self._writer.close()
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()

    async def _load_models(self, reader: asyncio.StreamReader) -> None:
        self._send(self._load)
        match await _receive(reader):
            case wire.Loaded(device):
                self.status, self.device = "ok", device
            case wire.LoadFailed(message):
                raise ModelError(message)
            case _:
                status = await self._process.wait()
                raise EngineError(f"The engine exited with status {status} while loading.")

    def _send(self, command: wire.Command) -> None:
        # A closed socket means a dead engine, which `supervise` is about to report.
        if not self._writer.is_closing():
            self._writer.write(wire.frame(command))

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if pending := self._pending.get(update.id):
                pending.inbox.put_nowait(update)
                if update.finish or update.error:
                    del self._pending[update.id]

    def _fail_all(self, message: str) -> None:
        self.running = self.waiting = 0
        self._deliver([Update(request_id, error=message) for request_id in self._pending])


async def _receive(reader: asyncio.StreamReader) -> wire.Report | None:
    try:
        (length,) = wire.LENGTH.unpack(await reader.readexactly(wire.LENGTH.size))
        return wire.decode_report(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
