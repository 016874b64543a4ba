"""A recorded list of kernel calls, and the threads that replay it.

A whole step is one parallel region. Each thread has its own run of a call's cells, so that it
streams through memory, and then helps with the others'. Threads wait for cells, never for each
other, so one that the system runs late does not hold up the rest.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from torch import Tensor

from lwt_engine.ops.arena import Arena
from lwt_engine.ops.cpu.intrinsics import acquire, call_kernel, fetch_add, prefetch_for_later
from lwt_engine.ops.cpu.jit import Kernel, inline
from lwt_engine.ops.cpu.target import CACHE_LINE
from lwt_engine.ops.interface import CPU

ALL_ROWS = 1 << 30

_SPINS_BEFORE_YIELD = 4096
_COUNTER_STRIDE = CACHE_LINE // 8
# Of a second-level cache, for weights that a thread fetches while it waits.
_MAX_FETCHED_BYTES = 256 << 10
_LINES_PER_SPIN = 4
_sched_yield = numba.types.ExternalFunction("sched_yield", numba.int32())


class Call(NamedTuple):
    """A row of the table that the threads walk. Pointers are held as addresses."""

    kernel: int
    arguments: int
    stage: int
    block_rows: int
    columns: int
    repeats_per_row: int
    max_repeats: int
    next_weights: int = 0
    """What the next product reads, for a thread to fetch while it waits."""
    next_weights_bytes: int = 0


_CALL = np.dtype([(name, np.int64) for name in Call._fields])


class Program:
    def __init__(self, threads: int) -> None:
        self.empty = Arena(CPU).empty
        self._threads = threads
        self._calls = np.empty(0, _CALL)
        self._counters = np.empty(0, np.int64)
        self._last_product = 0
        self._max_rows: list[int] = []
        self._keep_alive: list[object] = []

    def begin_stage(self, max_rows: int) -> None:
        self._max_rows.append(max_rows)

    def add(
        self,
        kernel: Kernel,
        arguments: Any,
        block_rows: int,
        columns: int = 1,
        weights: Tensor | None = None,
        repeats_per_row: int = 1,
        max_repeats: int = 1,
    ) -> None:
        """Record a call. Only addresses are kept: its tensors must outlive the program.

        `weights` are what its columns read, in order. For work that grows with the batch, the
        grid has `columns * min(rows * repeats_per_row, max_repeats)` columns.
        """
        if weights is not None:
            before = self._calls[self._last_product :]
            before["next_weights"] = weights.data_ptr()
            before["next_weights_bytes"] = weights.nbytes
            self._last_product = len(self._calls)
        address, struct = kernel.bind(arguments)
        packed = np.frombuffer(struct, np.int64)
        self._keep_alive.append(packed)
        call = Call(
            kernel=address,
            arguments=packed.ctypes.data,
            stage=len(self._max_rows) - 1,
            block_rows=block_rows,
            columns=columns,
            repeats_per_row=repeats_per_row,
            max_repeats=max_repeats,
        )
        self._calls = np.append(self._calls, np.array(call, _CALL))
        self._counters = np.empty(
            (self._threads + 1) * _COUNTER_STRIDE * len(self._calls), np.int64
        )

    def __call__(self, *row_counts: int) -> None:
        if any(rows > limit for rows, limit in zip(row_counts, self._max_rows, strict=True)):
            raise ValueError(f"{row_counts} rows do not fit buffers of {self._max_rows}.")
        self._counters.fill(0)
        _replay(self._calls, np.array(row_counts), self._counters, self._threads)


@inline
def _take_part(calls: Any, row_counts: Any, counters: Any, thread: int, threads: int) -> None:
    fetched = 0
    for index in range(len(calls)):
        call = calls[index]
        rows = row_counts[call.stage]
        blocks = (rows + call.block_rows - 1) // call.block_rows
        columns = call.columns * min(rows * call.repeats_per_row, call.max_repeats)
        cells = blocks * columns
        finished = index * (threads + 1) * _COUNTER_STRIDE
        for turn in range(threads):
            if turn > 0 and acquire(counters, finished) == cells:
                break
            owner, done = (thread + turn) % threads, 0
            claimed = finished + (1 + owner) * _COUNTER_STRIDE
            first, end = -(-cells * owner // threads), -(-cells * (owner + 1) // threads)
            while first + acquire(counters, claimed) < end:
                cell = first + fetch_add(counters, claimed, 1)
                if cell < end:
                    block, column = divmod(cell, columns)
                    start, stop = rows * block // blocks, rows * (block + 1) // blocks
                    call_kernel(call.kernel, call.arguments, start, stop, column)
                    done += 1
            if done:
                fetch_add(counters, finished, done)

        if index > 0 and call.next_weights != calls[index - 1].next_weights:
            fetched = 0
        share, spins = call.next_weights_bytes // threads, 0
        while acquire(counters, finished) < cells:
            if fetched < min(share, _MAX_FETCHED_BYTES):
                for _ in range(_LINES_PER_SPIN):
                    prefetch_for_later(call.next_weights + share * thread + fetched)
                    fetched += CACHE_LINE
            elif spins < _SPINS_BEFORE_YIELD:
                spins += 1
            else:
                _sched_yield()


@numba.njit(parallel=True, nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _replay(calls: Any, row_counts: Any, counters: Any, threads: int) -> None:
    for thread in numba.prange(threads):
        _take_part(calls, row_counts, counters, numba.int64(thread), threads)
