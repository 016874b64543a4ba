"""The gated recurrence, in place in the slot pool."""

from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import WIDTH, at, fma, load, prefetch, splat, store
from lwt_engine.ops.cpu.jit import Floats, Kernel, inline
from lwt_engine.ops.cpu.scalar import exp
from lwt_engine.ops.cpu.sequences import Sequences, beginning_in

# Added with each update, at no cost, so that a decaying state never becomes subnormal and slow.
_FLOOR = float32(1e-25)
_PREFETCH_AHEAD = 1024


class Grid(NamedTuple):
    """A tensor of [rows, A, B, ...] and its first four strides, which are 0 where it is shared."""

    data: Floats
    row: int
    outer: int
    inner: int
    channel: int


class Recurrence(NamedTuple):
    q: Grid
    k: Grid
    v: Grid
    log_gate: Grid
    pool: Grid
    y: Grid
    scale: float
    sequences: Sequences
    outer_size: int
    inner_size: int
    key_size: int
    value_size: int
    columns: int


@inline
def _cell(grid: Grid, row: int, outer: int, inner: int) -> Floats:
    return at(grid.data, row * grid.row + outer * grid.outer + inner * grid.inner)


@inline
def _advance(a: Recurrence, state: Floats, token: int, outer: int, inner: int) -> None:
    q, k = _cell(a.q, token, outer, inner), _cell(a.k, token, outer, inner)
    v, y = _cell(a.v, token, outer, inner), _cell(a.y, token, outer, inner)
    log_gate = _cell(a.log_gate, token, outer, inner)
    shared_gate, scale = exp(log_gate[0]), float32(a.scale)
    whole_vectors = a.value_size - a.value_size % WIDTH

    for j in range(0, whole_vectors, WIDTH):
        values, sums = load(at(v, j)), splat(0)
        for i in range(a.key_size):
            gate = exp(log_gate[i]) if a.log_gate.channel else shared_gate
            row = at(state, i * a.value_size + j)
            prefetch(at(row, _PREFETCH_AHEAD))
            updated = fma(splat(gate), load(row), fma(splat(k[i]), values, splat(_FLOOR)))
            store(row, updated)
            sums = fma(splat(q[i]), updated, sums)
        store(at(y, j), fma(splat(scale), sums, splat(0)))

    if whole_vectors < a.value_size:
        for j in range(whole_vectors, a.value_size):
            y[j] = 0
        for i in range(a.key_size):
            gate = exp(log_gate[i]) if a.log_gate.channel else shared_gate
            row, key, query = at(state, i * a.value_size), k[i], q[i] * scale
            for j in range(whole_vectors, a.value_size):
                row[j] = element = gate * row[j] + (key * v[j] + _FLOOR)
                y[j] += query * element


@Kernel
def recurrence(arguments: Any, start: int, stop: int, column: int) -> None:
    """A column is a run of states."""
    a = arguments[0]
    states = a.outer_size * a.inner_size
    for sequence in beginning_in(a.sequences, start, stop):
        first, end = a.sequences.starts[sequence], a.sequences.starts[sequence + 1]
        for index in range(states * column // a.columns, states * (column + 1) // a.columns):
            outer, inner = divmod(index, a.inner_size)
            state = _cell(a.pool, a.sequences.slots[sequence], outer, inner)
            # One state for all the tokens: it stays in the first-level cache.
            for token in range(first, end):
                _advance(a, state, token, outer, inner)
