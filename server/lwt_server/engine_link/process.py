"""Starts the engine's process, on the first path that works."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec

from lwt_engine.errors import EngineError
from lwt_engine.shared import wire
from lwt_engine.shared.settings import PATHS, ComputePath
from lwt_server.errors import describe_exit

logger = logging.getLogger(__name__)

# For each model on a GPU path, which can hang. Compiling takes a fraction of this.
GPU_START_SECONDS = 600

# Defaults, which the user's environment overrides.
_ENGINE_ENVIRONMENT = {
    # Threads that spin between steps would take the processor from the HTTP process.
    "OMP_WAIT_POLICY": "passive",
    # Huge pages for weights and states.
    "THP_MEM_ALLOC_ENABLE": "1",
    # Left to itself, malloc raises these and then keeps the large blocks that are freed. Any
    # lower, and each row of log-probabilities would be mapped anew.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 20),
}


def engine_environment() -> dict[str, str]:
    return _ENGINE_ENVIRONMENT | dict(os.environ)


@dataclass(frozen=True)
class EngineProcess:
    _process: asyncio.subprocess.Process
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter
    _fetches: socket.socket
    _fetcher: ThreadPoolExecutor

    def send(self, command: wire.Command) -> None:
        # A closed socket means a dead engine, which `receive` is about to report.
        if not self._writer.is_closing():
            self._writer.write(wire.frame(command))

    async def drain(self) -> None:
        """Wait until most of what was sent has been taken."""
        with contextlib.suppress(ConnectionError):
            await self._writer.drain()

    async def receive(self) -> wire.Report | None:
        """None if it has died."""
        try:
            (length,) = wire.LENGTH.unpack(await self._reader.readexactly(wire.LENGTH.size))
            return wire.decode_report(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def fetch(self, command: wire.Fetch) -> bytearray | None:
        """On one thread, where a cancelled call cannot leave half an answer in the socket."""

        def exchange() -> bytearray | None:
            with contextlib.suppress(OSError):
                self._fetches.sendall(wire.frame(command))
                return wire.receive_fetched(self._fetches)
            return None

        return await asyncio.wrap_future(self._fetcher.submit(exchange))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def ending(self) -> str:
        return f"The engine {describe_exit(await self._process.wait())}."


class Launcher:
    def __init__(self, load: wire.Load, graphs: bool) -> None:
        self.fallbacks: dict[str, str] = {}
        """Why each faster path is not in use."""
        self._load = load
        self._barred = {} if graphs else {"graphs": "Turned off by --no-graphs."}

    def distrust(self, compute_path: ComputePath, ending: str) -> None:
        """A graph can pass the check and still fault now and then."""
        if compute_path == "graphs":
            self._barred[compute_path] = ending

    @contextlib.asynccontextmanager
    async def start(self) -> AsyncIterator[tuple[EngineProcess, wire.Loaded]]:
        """Each path gets a new process: a GPU fault can kill one, or spoil all its later calls."""
        self.fallbacks = dict(self._barred)
        for compute_path in PATHS[self._load.device]:
            if compute_path in self._barred:
                continue
            async with _spawn() as process:
                outcome = await self._load_on(process, compute_path)
                if isinstance(outcome, wire.Loaded):
                    if outcome.no_gpu:
                        logger.info("Using the CPU. %s", outcome.no_gpu)
                        self.fallbacks["gpu"] = outcome.no_gpu
                    yield process, outcome
                    return
            self.fallbacks[compute_path] = outcome
            logger.warning("The %s path failed. %s", compute_path, outcome)
        device = "GPU" if self._load.device == "gpu" else "engine"
        reasons = " ".join(dict.fromkeys(self.fallbacks.values()))
        raise EngineError(f"The {device} cannot be used; see `lwt doctor`. {reasons}")

    async def _load_on(
        self, process: EngineProcess, compute_path: ComputePath
    ) -> wire.Loaded | str:
        """Or why it failed."""
        process.send(msgspec.structs.replace(self._load, compute_path=compute_path))
        patience = None if compute_path == "cpu" else GPU_START_SECONDS * len(self._load.models)
        remedies: list[str] = []
        try:
            async with asyncio.timeout(patience):
                while isinstance(report := await process.receive(), wire.Advice):
                    remedies = report.remedies
                    logger.warning("%s", " ".join(remedies))
        except TimeoutError:
            report = wire.PathFailed(f"The engine did not start in {patience} seconds.")
        if isinstance(report, wire.Loaded):
            return report
        if isinstance(report, wire.LoadFailed):
            raise EngineError(report.message)
        reason = report.reason if isinstance(report, wire.PathFailed) else await process.ending()
        return " ".join([reason, *remedies])


@contextlib.asynccontextmanager
async def _spawn() -> AsyncIterator[EngineProcess]:
    (ours, theirs), (our_fetches, their_fetches) = socket.socketpair(), socket.socketpair()
    with theirs, their_fetches:
        descriptors = theirs.fileno(), their_fetches.fileno()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "lwt_engine.process.worker", *map(str, descriptors)),
            pass_fds=descriptors,
            env=engine_environment(),
            # Ctrl-C is for the server, which then ends the engine.
            start_new_session=True,
        )
    reader, writer = await asyncio.open_connection(sock=ours)
    fetcher = ThreadPoolExecutor(1)
    engine = EngineProcess(process, reader, writer, our_fetches, fetcher)
    try:
        yield engine
    finally:
        writer.close()
        fetcher.submit(our_fetches.close)
        engine.kill()
        await process.wait()
