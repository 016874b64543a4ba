"""What this machine's memory and arithmetic allow, on all the threads that the engine uses."""

import time
from typing import Any, NamedTuple

import joblib
import torch

from lwt_engine.ops.cpu.integers import BLOCK_WORDS, DOTS, GROUP, add_dots, begin_dots, end_dots
from lwt_engine.ops.cpu.intrinsics import at, prefetch
from lwt_engine.ops.cpu.jit import Counts, Floats, Kernel, Weights
from lwt_engine.ops.cpu.program import Program
from lwt_engine.ops.cpu.target import CACHE_LINE, TALL_WIDTH, TILE_ROWS, WIDTH
from lwt_engine.ops.cpu.vectors import add, add_outer, load, splat, store, store_tile

_MEMORY_BYTES = 1 << 30
_CELLS = 256
_STEPS = 1 << 15


class _Read(NamedTuple):
    data: Floats
    size: int
    runs: int
    ahead: int
    out: Floats


def _read(arguments: Any, _start: int, _stop: int, cell: int) -> None:
    a = arguments[0]
    total, length = splat(0, WIDTH), a.size // a.runs
    for i in range(0, length, WIDTH):
        for run in range(a.runs):
            place = at(a.data, cell * a.size + run * length + i)
            if a.ahead:
                for line in range(0, WIDTH, CACHE_LINE // 4):
                    prefetch(at(place, a.ahead + line))
            total = add(total, load(place, total))
    store(at(a.out, cell * WIDTH), total)


class _Arithmetic(NamedTuple):
    floats: Floats
    words: Counts
    weights: Weights
    out: Floats


def _multiply_floats(arguments: Any, _start: int, _stop: int, cell: int) -> None:
    a = arguments[0]
    z = splat(0, TALL_WIDTH)
    tile = z, z, z, z, z, z
    for i in range(_STEPS):
        tile = add_outer(tile, at(a.floats, i % DOTS), DOTS, load(at(a.floats, i % 2 * WIDTH), z))
    store_tile(at(a.out, cell * TILE_ROWS * WIDTH), WIDTH, tile)


def _multiply_integers(arguments: Any, _start: int, _stop: int, cell: int) -> None:
    a = arguments[0]
    z = splat(0, TALL_WIDTH)
    tile = z, z, z, z, z, z
    dots = begin_dots(tile, a.words, BLOCK_WORDS)
    for i in range(_STEPS):
        weights = at(a.weights, i % 2 * GROUP * WIDTH)
        dots = add_dots(dots, at(a.words, i % DOTS), BLOCK_WORDS, weights)
    store_tile(
        at(a.out, cell * TILE_ROWS * WIDTH),
        WIDTH,
        end_dots(tile, dots, a.words, BLOCK_WORDS, splat(1, TALL_WIDTH)),
    )


class Machine:
    """Each figure is the best of a few tries, as a limit should be, and is for one second."""

    def __init__(self) -> None:
        self._threads = joblib.cpu_count(only_physical_cores=True)
        self._data, self._out = (
            torch.ones(_MEMORY_BYTES // 4),
            torch.empty(_CELLS * TILE_ROWS * WIDTH),
        )
        self._reader = Kernel(_read, cache=False)

    def bytes_read(self) -> float:
        size = len(self._data) // _CELLS
        ways = (
            _Read(self._data, size, n, ahead, self._out) for n in (1, 2, 8) for ahead in (0, 1024)
        )
        return max(_MEMORY_BYTES / self._seconds(self._reader, way) for way in ways)

    def operations(self) -> tuple[float, float]:
        """In float32 and in int8. A multiply-add counts as two."""
        words = torch.ones(TILE_ROWS * BLOCK_WORDS, dtype=torch.int32)
        weights = torch.ones(2 * GROUP * WIDTH, dtype=torch.int8)
        operands = _Arithmetic(self._data, words, weights, self._out)
        kernels = (Kernel(f, cache=False) for f in (_multiply_floats, _multiply_integers))
        floats, integers = (min(self._seconds(k, operands) for _ in range(5)) for k in kernels)
        count = 2 * _CELLS * _STEPS * TILE_ROWS * TALL_WIDTH
        return count / floats, GROUP * count / integers

    def _seconds(self, kernel: Kernel, arguments: Any) -> float:
        program = Program(self._threads)
        program.begin_stage(1)
        program.add(kernel, arguments, 1, _CELLS)
        started = time.perf_counter()
        program(1)
        return time.perf_counter() - started
