"""The engine's process: `python -m lwt_engine.process.worker COMMANDS_FD FETCHES_FD`."""

import contextlib
import gc
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable

from torch import Tensor

from lwt_engine.diagnostics.tracing import TracingEngine
from lwt_engine.engine import Engine
from lwt_engine.errors import MissingOriginError, RequestError
from lwt_engine.messages import Fault, Update
from lwt_engine.process.startup import load_engines
from lwt_engine.shared import wire
from lwt_engine.shared.settings import Budgets

# A frame takes a tenth of a millisecond from the kernels on its way to a client, so quick steps
# in the middle of replies share one.
_FRAME_SECONDS = 0.004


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

    # States cross the sockets on other threads, so that no step waits for one.
    commands = queue.SimpleQueue[wire.Command | None]()
    threading.Thread(
        target=_read_commands, args=(connection, commands, engines), daemon=True
    ).start()
    threading.Thread(target=_answer_fetches, args=(fetches, engines), daemon=True).start()
    while True:
        updates: list[Update] = []
        is_idle = not any(engine.has_work for engine in engines)
        while is_idle or not commands.empty():
            if (command := commands.get()) is None:
                return
            updates += _obey(command, engines)
            is_idle = False
        batches = _step(engines, updates, may_go_on=commands.empty)
        running = sum(len(engine.scheduler.running) for engine in engines)
        waiting = sum(engine.waiting for engine in engines)
        cached = Budgets(
            *map(sum, zip(*(engine.snapshots.used for engine in engines), strict=True))
        )
        connection.sendall(wire.frame(wire.Stepped(updates, running, waiting, cached, batches)))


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


def _read_commands(
    connection: socket.socket,
    commands: queue.SimpleQueue[wire.Command | None],
    engines: list[Engine],
) -> None:
    try:
        with contextlib.suppress(ConnectionError):
            while True:
                command = wire.decode_command(wire.receive(connection))
                if isinstance(command, wire.Submit) and (grammar := command.requests[0].grammar):
                    _compile_ahead(grammar, engines[command.model])
                commands.put(command)
    finally:
        commands.put(None)


def _compile_ahead(grammar: str, engine: Engine) -> None:
    # The engine meets the same error, and reports it.
    with contextlib.suppress(RequestError):
        if engine.grammars:
            engine.grammars.compiled(grammar)


def _answer_fetches(connection: socket.socket, engines: list[Engine]) -> None:
    with connection, contextlib.suppress(ConnectionError):
        while isinstance(fetch := wire.decode_command(wire.receive(connection)), wire.Fetch):
            _send_state(connection, engines[fetch.model].snapshots.get(fetch.name))


def _send_state(connection: socket.socket, state: Tensor | None) -> None:
    data = b"" if state is None else state.cpu().numpy().data
    connection.sendall(wire.LENGTH.pack(len(data)))
    connection.sendall(data)


def _tracer_of(engine: Engine, engines: list[Engine]) -> Engine:
    """Made when first needed, and then stepped with the models' own."""
    for other in engines:
        if isinstance(other, TracingEngine) and other.config is engine.config:
            return other
    engines.append(TracingEngine(engine))
    return engines[-1]


def _obey(command: wire.Command, engines: list[Engine]) -> list[Update]:
    refusals = []
    match command:
        case wire.Submit(model, requests, traced):
            engine = _tracer_of(engines[model], engines) if traced else engines[model]
            for request in requests:
                try:
                    engine.add(request)
                except RequestError as error:
                    is_missing = isinstance(error, MissingOriginError)
                    fault: Fault = "missing origin" if is_missing else "request"
                    refusals.append(Update(request.id, error=str(error), fault=fault))
        case wire.Abort(ids):
            for engine in engines:
                for request_id in ids:
                    engine.abort(request_id)
        case wire.Pin(referrer, names):
            for engine in engines:
                engine.snapshots.pin(referrer, names)
        case wire.Forget(referrer):
            for engine in engines:
                engine.snapshots.forget(referrer)
    return refusals


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        serve(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]))
