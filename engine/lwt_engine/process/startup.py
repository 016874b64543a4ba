"""Loads the server's models on one compute path, and checks them there."""

import socket
from pathlib import Path

from lwt_engine.devices import backends
from lwt_engine.devices.host import Host, kernel_faults
from lwt_engine.devices.sizing import pool_budgets, start_engine
from lwt_engine.diagnostics.whole_model import check_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import DeviceError, ModelError
from lwt_engine.messages import Request
from lwt_engine.models.checkpoint import fingerprint
from lwt_engine.shared import wire
from lwt_engine.shared.settings import Budgets


def load_engines(load: wire.Load, connection: socket.socket) -> tuple[wire.Report, list[Engine]]:
    folders = [Path(model.folder) for model in load.models]
    gpu = no_gpu = None
    try:
        gpu = None if load.compute_path == "cpu" else backends.find_gpu()
    except DeviceError as error:
        if load.device == "gpu":
            return wire.LoadFailed(f"The GPU cannot be used. {error}"), []
        no_gpu = str(error)
    if gpu and (remedies := list(kernel_faults(Host.inspect(), gpu.architecture))):
        connection.sendall(wire.frame(wire.Advice(remedies)))
    try:
        backend = (
            backends.gpu_backend(gpu, load.compute_path, load.weight_format)
            if gpu
            else backends.cpu_backend(load.threads, load.weight_format)
        )
        budgets = pool_budgets(folders, backend, load.pool_bytes)
        engines = [
            _start(model, budget, backend, load)
            for model, budget in zip(load.models, budgets, strict=True)
        ]
    except ModelError as error:
        return wire.LoadFailed(str(error)), []
    except Exception as error:
        if gpu is None:
            raise
        return wire.PathFailed(backends.explain(error)), []
    loaded = wire.Loaded(
        device=backend.description,
        compute_path=backend.compute_path,
        slots=[engine.scheduler.slots for engine in engines],
        max_contexts=[engine.max_context for engine in engines],
        fingerprints=[fingerprint(folder, backend.ops.weight_format) for folder in folders],
        no_gpu=no_gpu,
    )
    return loaded, engines


def _start(
    model: wire.ModelToLoad, pool_bytes: int, backend: backends.Backend, load: wire.Load
) -> Engine:
    """Also runs it, so that nothing is left to compile when the first request comes."""
    folder, cache = Path(model.folder), Budgets(*(size // len(load.models) for size in load.cache))
    engine = start_engine(
        folder, backend, pool_bytes, load.slots, cache, model.end_tokens, model.num_token_ids
    )
    if backend.compute_path == "cpu":
        engine.run(Request(0, [engine.config.eos_token_id], max_tokens=1))
    else:
        check_engine(engine, folder)
    return engine
