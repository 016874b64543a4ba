"""The engine's process: `python -m lwt_engine.worker COMMANDS_FD FETCHES_FD`."""

import contextlib
import gc
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from lwt_engine import backends, wire
from lwt_engine.checks.whole_model import check_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import DeviceError, MissingOriginError, ModelError, RequestError
from lwt_engine.grammars import Grammars
from lwt_engine.host import Host, kernel_faults
from lwt_engine.messages import Fault, Request, Update
from lwt_engine.models.checkpoint import fingerprint
from lwt_engine.settings import Budgets
from lwt_engine.tracing import TracingEngine

# A frame takes a tenth of a millisecond from the kernels on its way to a client, so quick steps
# in the middle of replies share one.
_FRAME_SECONDS = 0.004


def serve(connection: socket.socket, fetches: socket.socket) -> None:
    load = wire.decode_command(wire.receive(connection))
    assert isinstance(load, wire.Load)
    report, engines = _load(load, connection)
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
            updates += engine.step(any(other.scheduler.has_replies for other in others))
        batches += [engine.batch_size for engine in engines if engine.batch_size]
        steps += 1
        has_time = (time.perf_counter() - started) * (steps + 1) / steps < _FRAME_SECONDS
        is_routine = any(e.has_work for e in engines) and not any(e.has_news for e in engines)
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


def _load(load: wire.Load, connection: socket.socket) -> tuple[wire.Report, list[Engine]]:
    gpu = no_gpu = None
    try:
        gpu = None if load.path == "cpu" else backends.find_gpu()
    except DeviceError as error:
        if load.device == "gpu":
            return wire.LoadFailed(f"The GPU cannot be used. {error}"), []
        no_gpu = str(error)
    if gpu and (remedies := list(kernel_faults(Host.inspect(), gpu.architecture))):
        connection.sendall(wire.frame(wire.Advice(remedies)))
    try:
        backend = (
            backends.gpu_backend(gpu, load.path, load.weights)
            if gpu
            else backends.cpu_backend(load.threads, load.weights)
        )
        engines = [_start(index, backend, load) for index in range(len(load.folders))]
    except ModelError as error:
        return wire.LoadFailed(str(error)), []
    except Exception as error:
        if gpu is None:
            raise
        return wire.PathFailed(backends.explain(error)), []
    slots = [engine.scheduler.slots for engine in engines]
    weights = [fingerprint(Path(folder), backend.ops.weights) for folder in load.folders]
    return wire.Loaded(backend.description, backend.path, slots, weights, no_gpu), engines


def _start(index: int, backend: backends.Backend, load: wire.Load) -> Engine:
    """Also runs it, so that nothing is left to compile when the first request comes."""
    folder = Path(load.folders[index])
    pool_bytes, *cache = (budget // len(load.folders) for budget in (load.pool_bytes, *load.cache))
    engine = backends.start_engine(folder, backend, pool_bytes, load.slots, Budgets(*cache))
    engine.runner.end_at(load.ends[index])
    engine.grammars = Grammars(folder, engine.config)
    if backend.path == "cpu":
        engine.run(Request(0, [engine.config.eos_token_id], max_tokens=1))
    else:
        check_engine(engine, folder)
    return engine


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
        case wire.Keep(holder, names):
            for engine in engines:
                engine.snapshots.keep(holder, names)
        case wire.Forget(holder):
            for engine in engines:
                engine.snapshots.forget(holder)
    return refusals


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        serve(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]))
