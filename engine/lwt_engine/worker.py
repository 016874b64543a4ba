"""The engine's process: `python -m lwt_engine.worker SOCKET_FD`. It ends when the socket does."""

import contextlib
import gc
import math
import os
import select
import socket
import sys
from pathlib import Path

import joblib
import torch

from lwt_engine import wire
from lwt_engine.engine import Engine
from lwt_engine.errors import ModelError, RequestError
from lwt_engine.messages import Request, Update
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps


def serve(connection: socket.socket) -> None:
    load = _receive(connection)
    assert isinstance(load, wire.Load)
    # joblib's count respects affinity and a container's CPU quota.
    ops = CpuOps(load.threads or joblib.cpu_count(only_physical_cores=True))
    torch.set_num_threads(ops.threads)
    try:
        engines = [_start_engine(Path(folder), ops, load.slots) for folder in load.folders]
    except ModelError as error:
        connection.sendall(wire.frame(wire.LoadFailed(str(error))))
        return
    # Or a full collection would walk all of torch and Numba in the middle of a stream.
    gc.freeze()
    device = f"cpu, {ops.threads} thread{'s' if ops.threads > 1 else ''}"
    connection.sendall(wire.frame(wire.Loaded(device)))

    incoming = select.poll()
    incoming.register(connection, select.POLLIN)
    while True:
        updates: list[Update] = []
        timeout = 0 if any(engine.has_work for engine in engines) else None
        while incoming.poll(timeout):
            updates += _obey(_receive(connection), engines)
            timeout = 0
        for engine in engines:
            updates += engine.step()
        running = sum(len(engine.scheduler.running) for engine in engines)
        waiting = sum(len(engine.scheduler.waiting) for engine in engines)
        connection.sendall(wire.frame(wire.Stepped(updates, running, waiting)))


def _start_engine(folder: Path, ops: CpuOps, slots: int) -> Engine:
    model = load_model(folder, ops)
    state_bytes = 4 * model.config.layers * math.prod(model.state_shape)
    if slots * state_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ModelError(
            f"{slots} states of {state_bytes / 1e6:.1f} MB for {folder.name} exceed this "
            "machine's memory; use fewer slots."
        )
    engine = Engine(model, slots)
    # One step, so that nothing is left to compile when the first request comes.
    engine.run(Request(0, [engine.config.eos_token_id], max_tokens=1))
    return engine


def _obey(command: wire.Command, engines: list[Engine]) -> list[Update]:
    refusals = []
    match command:
        case wire.Submit(model, requests):
            for request in requests:
                try:
                    engines[model].add(request)
                except RequestError as error:
                    refusals.append(Update(request.id, error=str(error)))
        case wire.Abort(ids):
            for engine in engines:
                for request_id in ids:
                    engine.abort(request_id)
    return refusals


def _receive(connection: socket.socket) -> wire.Command:
    (length,) = wire.LENGTH.unpack(_read(connection, wire.LENGTH.size))
    return wire.decode_command(_read(connection, length))


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += piece
    return data


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
