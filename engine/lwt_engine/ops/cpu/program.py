"""A recorded list of kernel calls, and the threads that replay it.

A whole step is one parallel region. Each thread has its own run of a call's cells, so that it
streams through memory, and then helps with the others'. Threads wait for cells, never for each
other, so one that the system runs late does not hold up the rest.
"""

from typing import Any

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
_NEXT_WEIGHTS = 7
_sched_yield = numba.types.ExternalFunction("sched_yield", numba.int32())


class Program:
    def __init__(self, threads: int) -> None:
        self.empty = Arena(CPU).empty
        self._threads = threads
        self._calls = np.empty((0, 9), np.int64)
        self._counters = np.empty(0, np.int64)
        self._last_to_read = 0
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
        repeats: tuple[int, int] = (1, 1),
    ) -> None:
        """Record a call. Only addresses are kept: its tensors must outlive the program.

        `weights` are what its columns read, in order. The columns are repeated the first of
        `repeats` times for each row, but at most the second.
        """
        if weights is not None:
            self._calls[self._last_to_read :, _NEXT_WEIGHTS:] = weights.data_ptr(), weights.nbytes
            self._last_to_read = len(self._calls)
        address, struct = kernel.bind(arguments)
        packed = np.frombuffer(struct, np.int64)
        self._keep_alive.append(packed)
        stage = len(self._max_rows) - 1
        call = address, packed.ctypes.data, stage, block_rows, columns, *repeats, 0, 0
        self._calls = np.vstack([self._calls, call])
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
        address, arguments, stage, block_rows, columns, each, limit, ahead, size = calls[index]
        rows = row_counts[stage]
        blocks = (rows + block_rows - 1) // block_rows
        columns *= min(rows * each, limit)
        cells = blocks * columns
        finished = index * (threads + 1) * _COUNTER_STRIDE
        for turn in range(threads):
            if turn and acquire(counters, finished) == cells:
                break
            owner, done = (thread + turn) % threads, 0
            claimed = finished + (1 + owner) * _COUNTER_STRIDE
            first, end = -(-cells * owner // threads), -(-cells * (owner + 1) // threads)
            while first + acquire(counters, claimed) < end:
                cell = first + fetch_add(counters, claimed, 1)
                if cell < end:
                    block, column = divmod(cell, columns)
                    start, stop = rows * block // blocks, rows * (block + 1) // blocks
                    call_kernel(address, arguments, start, stop, column)
                    done += 1
            if done:
                fetch_add(counters, finished, done)

        if index and ahead != calls[index - 1, _NEXT_WEIGHTS]:
            fetched = 0
        share, spins = size // threads, 0
        while acquire(counters, finished) < cells:
            if fetched < min(share, _MAX_FETCHED_BYTES):
                for _ in range(_LINES_PER_SPIN):
                    prefetch_for_later(ahead + share * thread + fetched)
                    fetched += CACHE_LINE
            elif spins < _SPINS_BEFORE_YIELD:
                spins += 1
            else:
                _sched_yield()


@numba.njit(parallel=True, nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _replay(calls: Any, row_counts: Any, counters: Any, threads: int) -> None:
    for thread in numba.prange(threads):
        _take_part(calls, row_counts, counters, numba.int64(thread), threads)
