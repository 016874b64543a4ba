"""Divides a memory budget into slots and pages, and starts an engine with them.

Free memory is never asked for: an APU shares it with the host and reports it wrongly.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch

from lwt_engine.devices.backends import Backend
from lwt_engine.engine import Engine
from lwt_engine.errors import ModelError
from lwt_engine.models.checkpoint import load_model, weight_bytes
from lwt_engine.ops.interface import CPU
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.grammars import Grammars
from lwt_engine.shared.settings import (
    DEFAULT_POOL_BYTES,
    MAX_SLOTS,
    NO_SNAPSHOTS,
    PAGE_SIZE,
    Budgets,
    pages_for,
)
from lwt_engine.step.sampler import BYTES_PER_TOKEN

# A slot is of use only with pages for about this many tokens.
_TOKENS_PER_SLOT = 1024
# Of a short window, pages for more than this many texts a slot would never be used.
_MAX_WINDOWS_PER_SLOT = 4
_MIN_PAGES = 2
# Python, torch and the compilers, in both processes.
_LIBRARY_BYTES = 600 << 20
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class PoolSize(NamedTuple):
    slots: int
    pages: int
    total_bytes: int


def pool_budgets(folders: list[Path], backend: Backend, pool_bytes: int | None) -> list[int]:
    """Each model's share. By default, one with attention gets room for its whole window."""
    device, weight_format = backend.ops.device, backend.ops.weight_format
    weights = sum(weight_bytes(folder, weight_format) for folder in folders)
    if device == CPU:
        memory = _usable_host_bytes()
        if weights + _LIBRARY_BYTES > memory:
            remedy = "a smaller model" if weight_format == torch.int8 else "--weights int8"
            raise ModelError(
                f"The weights take {_size(weights)} and the libraries {_size(_LIBRARY_BYTES)}, "
                f"but this machine has {_size(memory)} of memory; try {remedy}."
            )
        spare = (memory - weights - _LIBRARY_BYTES) // 2
    else:
        memory = torch.cuda.get_device_properties(device).total_memory
        spare = max((memory - weights) // 2, DEFAULT_POOL_BYTES)

    def share(config: ModelConfig) -> int:
        if pool_bytes is not None:
            return pool_bytes // len(folders)
        usual = DEFAULT_POOL_BYTES // len(folders)
        if config.kv is None or config.max_context is None:
            return usual
        # Slots take up to half of a pool.
        window_bytes = (config.max_context + 3 * PAGE_SIZE) * config.kv.bytes_per_token
        return min(max(usual, 2 * window_bytes), spare // len(folders))

    return [share(read_config(folder)) for folder in folders]


def pool_size(config: ModelConfig, pool_bytes: int, slots: int | None) -> PoolSize:
    """As many slots as fit, unless told a number. The runner adds a scratch slot and page."""
    slot_bytes = config.state_bytes + BYTES_PER_TOKEN * config.vocab_size
    if config.kv is None or config.max_context is None:
        slots = slots or max(1, min(pool_bytes // slot_bytes - 1, MAX_SLOTS))
        return PoolSize(slots, 0, (slots + 1) * slot_bytes)
    page_bytes = PAGE_SIZE * config.kv.bytes_per_token
    window_pages = pages_for(config.max_context)
    own_pages = min(_TOKENS_PER_SLOT // PAGE_SIZE, window_pages + 1)
    with_pages = slot_bytes + max(slot_bytes, own_pages * page_bytes)
    slots = slots or max(1, min(pool_bytes // with_pages - 1, MAX_SLOTS))
    fitting = (pool_bytes - (slots + 1) * slot_bytes) // page_bytes - 1
    pages = max(_MIN_PAGES, min(fitting, _MAX_WINDOWS_PER_SLOT * slots * window_pages))
    return PoolSize(slots, pages, (slots + 1) * slot_bytes + (pages + 1) * page_bytes)


def start_engine(
    folder: Path,
    backend: Backend,
    pool_bytes: int,
    slots: int | None,
    cache: Budgets = NO_SNAPSHOTS,
    end_tokens: Collection[int] = (),
    num_token_ids: int | None = None,
) -> Engine:
    config = read_config(folder)
    slots, pages, needed = pool_size(config, pool_bytes, slots)
    demand = f"{folder.name} needs {_size(needed)} for {slots} {'slot' if slots == 1 else 'slots'}"
    if needed > pool_bytes:
        raise ModelError(f"{demand}, but its share of --pool-memory is {_size(pool_bytes)}.")
    if backend.ops.device == CPU and needed > _host_bytes():
        raise ModelError(f"{demand}, which exceeds this machine's memory; lower --pool-memory.")
    if backend.compute_path == "cpu":
        cache = cache._replace(gpu=0)
    return Engine(
        load_model(folder, backend.ops),
        slots,
        prefill_budget=backend.prefill_budget,
        tokens_per_sync=backend.tokens_per_sync,
        cache=cache,
        prefill_budget_while_decoding=backend.prefill_budget_while_decoding,
        end_tokens=end_tokens,
        num_token_ids=num_token_ids,
        grammars=Grammars(folder, config),
        pages=pages,
    )


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _usable_host_bytes() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    return min([_host_bytes(), *(int(limit) for limit in limits if limit.isdigit())])


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 1 << 30 else f"{size / 2**20:,.1f} MiB"
