"""What this machine's memory and arithmetic allow, on all the threads that the engine uses."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lwt_engine.backends import cpu_backend
from lwt_engine.ops.cpu.integers import BLOCK_WORDS, DOTS, GROUP, add_dots, begin_dots, end_dots
from lwt_engine.ops.cpu.intrinsics import at, prefetch
from lwt_engine.ops.cpu.jit import Counts, Floats, Kernel, Weights
from lwt_engine.ops.cpu.program import Program
from lwt_engine.ops.cpu.target import CACHE_LINE, TALL_WIDTH, WIDTH
from lwt_engine.ops.cpu.vectors import add, add_outer, load, splat, store, store_tile

_MEMORY_BYTES = 1 << 30
_CELLS = 256
_STEPS = 1 << 15
_ROWS = 6
_TRIES = 5


class Limits(NamedTuple):
    bytes_read: float
    float_operations: float
    integer_operations: float
    """Each in a second. A multiply-add counts as two."""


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
    store_tile(at(a.out, cell * _ROWS * WIDTH), WIDTH, tile)


def _multiply_integers(arguments: Any, _start: int, _stop: int, cell: int) -> None:
    a = arguments[0]
    z = splat(0, TALL_WIDTH)
    tile = z, z, z, z, z, z
    dots = begin_dots(tile, a.words, BLOCK_WORDS)
    for i in range(_STEPS):
        weights = at(a.weights, i % 2 * GROUP * WIDTH)
        dots = add_dots(dots, at(a.words, i % DOTS), BLOCK_WORDS, weights)
    store_tile(at(a.out, cell * _ROWS * WIDTH), WIDTH, end_dots(tile, dots, a.words, BLOCK_WORDS))


def measure() -> Limits:
    """The best of several tries, and of several ways to read: a limit should be hard to reach."""
    threads = cpu_backend(None).ops.threads  # type: ignore[attr-defined]
    data, out = torch.ones(_MEMORY_BYTES // 4), torch.empty(_CELLS * _ROWS * WIDTH)

    def best_rate(function: Callable[..., None], arguments: Any, amount: int) -> float:
        program, kernel, seconds = Program(threads), Kernel(function, cache=False), []
        program.begin_stage(1)
        program.add(kernel, arguments, 1, _CELLS)
        for _ in range(_TRIES):
            started = time.perf_counter()
            program(1)
            seconds.append(time.perf_counter() - started)
        return amount / min(seconds)

    ways = [_Read(data, len(data) // _CELLS, n, ahead, out) for n in (1, 4) for ahead in (0, 1024)]
    words = torch.ones(_ROWS * BLOCK_WORDS, dtype=torch.int32)
    operands = _Arithmetic(data, words, torch.ones(2 * GROUP * WIDTH, dtype=torch.int8), out)
    operations = 2 * _CELLS * _STEPS * _ROWS * TALL_WIDTH
    return Limits(
        max(best_rate(_read, way, _MEMORY_BYTES) for way in ways),
        best_rate(_multiply_floats, operands, operations),
        best_rate(_multiply_integers, operands, GROUP * operations),
    )
