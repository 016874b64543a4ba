"""Starts an engine with as many slots as its memory budget holds."""

import os
from collections.abc import Collection
from pathlib import Path

from lwt_engine.devices.backends import Backend
from lwt_engine.engine import Engine
from lwt_engine.errors import ModelError
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.interface import CPU
from lwt_engine.shared.grammars import Grammars
from lwt_engine.shared.settings import MAX_SLOTS, NO_SNAPSHOTS, Budgets
from lwt_engine.step.sampler import BYTES_PER_TOKEN


def start_engine(
    folder: Path,
    backend: Backend,
    pool_bytes: int,
    slots: int | None,
    cache: Budgets = NO_SNAPSHOTS,
    end_tokens: Collection[int] = (),
) -> Engine:
    """With as many slots as `pool_bytes` hold, unless told a number.

    Free memory is never asked for: an APU shares it with the host and reports it wrongly.
    """
    model = load_model(folder, backend.ops)
    config = model.config
    each = config.state_bytes + BYTES_PER_TOKEN * config.vocab_size
    # The runner adds a scratch slot.
    slots = slots or max(1, min(pool_bytes // each - 1, MAX_SLOTS))
    needed = (slots + 1) * each
    demand = (
        f"{folder.name} needs {_mebibytes(needed)} for {slots} {'slot' if slots == 1 else 'slots'}"
    )
    if needed > pool_bytes:
        raise ModelError(f"{demand}, but its share of --pool-memory is {_mebibytes(pool_bytes)}.")
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if backend.ops.device == CPU and needed > host_bytes:
        raise ModelError(f"{demand}, which exceeds this machine's memory; lower --pool-memory.")
    if backend.compute_path == "cpu":
        cache = cache._replace(gpu=0)
    return Engine(
        model,
        slots,
        prefill_budget=backend.prefill_budget,
        tokens_per_sync=backend.tokens_per_sync,
        cache=cache,
        prefill_budget_while_decoding=backend.prefill_budget_while_decoding,
        end_tokens=end_tokens,
        grammars=Grammars(folder, config),
    )


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
