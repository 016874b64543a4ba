"""Runs the engine's process, and routes its updates to the requests that wait for them."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Literal

from lwt_engine import wire
from lwt_engine.errors import EngineError, ModelError
from lwt_engine.messages import Request, Update
from lwt_server.errors import ApiError

logger = logging.getLogger(__name__)

MOST_SEQUENCES = 2048

# Defaults, which the user's environment overrides.
_ENGINE_ENVIRONMENT = {
    # Threads that spin between steps would take the processor from the HTTP process.
    "OMP_WAIT_POLICY": "passive",
    # Huge pages for weights and states.
    "THP_MEM_ALLOC_ENABLE": "1",
}

Inbox = asyncio.Queue[Update]


class EngineClient:
    def __init__(self, load: wire.Load) -> None:
        self.status: Literal["loading", "ok", "restarting", "stopping"] = "loading"
        self.device: str | None = None
        self.running = self.waiting = 0
        self._load = load
        self._inboxes: dict[int, Inbox] = {}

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
        if len(self._inboxes) + len(requests) > MOST_SEQUENCES:
            raise ApiError(429, "The queue is full; try again shortly.", code="rate_limit_exceeded")
        self._inboxes.update((request.id, inbox) for request in requests)
        self._send(wire.Submit(model, requests))

    def abort(self, ids: Iterable[int]) -> None:
        """Never waits, so it is safe in a cancelled task."""
        if unfinished := [i for i in ids if self._inboxes.pop(i, None) is not None]:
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
            if (inbox := self._inboxes.get(update.id)) is not None:
                inbox.put_nowait(update)
                if update.finish or update.error:
                    del self._inboxes[update.id]

    def _fail_all(self, message: str) -> None:
        self.running = self.waiting = 0
        self._deliver([Update(request_id, error=message) for request_id in self._inboxes])


async def _receive(reader: asyncio.StreamReader) -> wire.Report | None:
    try:
        (length,) = wire.LENGTH.unpack(await reader.readexactly(wire.LENGTH.size))
        return wire.decode_report(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
