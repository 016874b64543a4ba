"""The engine's process: `python -m lwt_engine.process.worker COMMANDS_FD FETCHES_FD`."""

import contextlib
import gc
import socket
import sys
import threading
import time
from collections.abc import Callable

from torch import Tensor

from lwt_engine.engine import Engine
from lwt_engine.messages import Update
from lwt_engine.process.commands import Commands
from lwt_engine.process.reports import Reports
from lwt_engine.process.startup import load_engines
from lwt_engine.shared import wire
from lwt_engine.shared.settings import Budgets

# A frame takes a tenth of a millisecond from the kernels on its way to a client, so quick steps
# in the middle of replies share one.
_FRAME_SECONDS = 0.004
# A longer step has hung. A large model on a small CPU can take minutes.
_MAX_STEP_SECONDS = {"cpu": 1800, "cuda": 120}


def serve(connection: socket.socket, fetches: socket.socket) -> None:
    load = wire.decode_command(wire.receive(connection))
    assert isinstance(load, wire.Load)
    report, engines = load_engines(load, connection)
    connection.sendall(wire.frame(report))
    if not engines:
        return
    gc.collect()
    # Or a full collection would walk all of torch and the compilers in the middle of a stream.
    gc.freeze()

    commands = Commands(connection, engines)
    reports = Reports(connection, _MAX_STEP_SECONDS[engines[0].model.ops.device.type])
    # On a thread of its own, so that no step waits for a state to cross the socket.
    threading.Thread(target=_answer_fetches, args=(fetches, engines), daemon=True).start()
    while True:
        updates: list[Update] = []
        if not any(engine.has_work for engine in engines):
            reports.busy_since = None
            updates += commands.obey_next()
        reports.busy_since = time.monotonic()
        while not commands.is_empty():
            updates += commands.obey_next()
        batches = _step(engines, updates, may_go_on=commands.is_empty)
        running = sum(len(engine.scheduler.running) for engine in engines)
        waiting = sum(engine.waiting for engine in engines)
        used = [engine.snapshots.used for engine in engines]
        cached = Budgets(memory=sum(u.memory for u in used), gpu=sum(u.gpu for u in used))
        reports.send(wire.Stepped(updates, running, waiting, cached, batches))


def _step(engines: list[Engine], updates: list[Update], may_go_on: Callable[[], bool]) -> list[int]:
    """Add a frame's worth to `updates`, and return the size of each batch."""
    batches, started, steps = list[int](), time.perf_counter(), 0
    while True:
        for engine in engines:
            others = (other for other in engines if other is not engine)
            updates += engine.step(any(other.scheduler.is_decoding for other in others))
        batches += [engine.batch_size for engine in engines if engine.batch_size]
        steps += 1
        has_time = (time.perf_counter() - started) * (steps + 1) / steps < _FRAME_SECONDS
        is_routine = any(e.has_work for e in engines) and not any(e.must_flush for e in engines)
        if not (has_time and is_routine and may_go_on()):
            return batches


def _answer_fetches(connection: socket.socket, engines: list[Engine]) -> None:
    with connection, contextlib.suppress(ConnectionError):
        while isinstance(fetch := wire.decode_command(wire.receive(connection)), wire.Fetch):
            snapshots = engines[fetch.model].snapshots
            if fetch.pages:
                _send_bytes(connection, snapshots.read_pages(fetch.name, *fetch.pages))
            else:
                _send_bytes(connection, snapshots.read_state(fetch.name))


def _send_bytes(connection: socket.socket, data: Tensor | None) -> None:
    connection.sendall(wire.LENGTH.pack(wire.MISSING if data is None else len(data)))
    if data is not None:
        connection.sendall(data.numpy().data)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        serve(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]))
