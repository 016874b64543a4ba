"""A recorded list of kernel calls, and the threads that replay it.

A whole step is one parallel region. Threads claim grid cells one at a time and wait for cells,
never for each other, so a thread that the system runs late does not hold up the rest.
"""

from typing import Any

import numba
import numpy as np

from lwt_engine.ops.arena import Arena
from lwt_engine.ops.cpu.intrinsics import CACHE_LINE, acquire, call_kernel, increment
from lwt_engine.ops.cpu.jit import Kernel, inline
from lwt_engine.ops.interface import CPU

ALL_ROWS = 1 << 30

_SPINS_BEFORE_YIELD = 4096
_COUNTER_STRIDE = CACHE_LINE // 8
_sched_yield = numba.types.ExternalFunction("sched_yield", numba.int32())


class Program:
    def __init__(self, threads: int) -> None:
        self.empty = Arena(CPU).empty
        self._threads = threads
        self._calls = np.empty((0, 5), np.int64)
        self._counters = np.empty(0, np.int64)
        self._most_rows: list[int] = []
        self._keep_alive: list[object] = []

    def begin_stage(self, most_rows: int) -> None:
        self._most_rows.append(most_rows)

    def add(self, kernel: Kernel, arguments: Any, block_rows: int, columns: int = 1) -> None:
        """Record a call. Only addresses are kept: its tensors must outlive the program."""
        address, struct = kernel.bind(arguments)
        packed = np.frombuffer(struct, np.int64)
        self._keep_alive.append(packed)
        stage = len(self._most_rows) - 1
        call = address, packed.ctypes.data, stage, block_rows, columns
        self._calls = np.vstack([self._calls, call])
        self._counters = np.empty(2 * _COUNTER_STRIDE * len(self._calls), np.int64)

    def __call__(self, *row_counts: int) -> None:
        if any(rows > most for rows, most in zip(row_counts, self._most_rows, strict=True)):
            raise ValueError(f"{row_counts} rows do not fit buffers of {self._most_rows}.")
        self._counters.fill(0)
        _replay(self._calls, np.array(row_counts), self._counters, self._threads)


@inline
def _take_part(calls: Any, row_counts: Any, counters: Any) -> None:
    for index in range(len(calls)):
        address, arguments, stage, block_rows, columns = calls[index]
        rows = row_counts[stage]
        blocks = (rows + block_rows - 1) // block_rows
        cells = blocks * columns
        claimed, finished = 2 * index * _COUNTER_STRIDE, (2 * index + 1) * _COUNTER_STRIDE
        cell = increment(counters, claimed)
        while cell < cells:
            start = cell // columns * block_rows
            call_kernel(address, arguments, start, min(start + block_rows, rows), cell % columns)
            increment(counters, finished)
            cell = increment(counters, claimed)
        spins = 0
        while acquire(counters, finished) < cells:
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                _sched_yield()


@numba.njit(parallel=True, nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _replay(calls: Any, row_counts: Any, counters: Any, threads: int) -> None:
    for _ in numba.prange(threads):
        _take_part(calls, row_counts, counters)
