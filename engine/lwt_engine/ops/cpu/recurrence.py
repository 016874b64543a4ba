"""The gated recurrence, in place in the slot pool."""

from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at, prefetch, stack_floats
from lwt_engine.ops.cpu.jit import Floats, Kernel, inline
from lwt_engine.ops.cpu.scalar import exp
from lwt_engine.ops.cpu.sequences import Sequences, beginning_in
from lwt_engine.ops.cpu.target import CACHE_LINE, WIDTH
from lwt_engine.ops.cpu.vectors import fma, load, load_some, splat, store, store_some

FLOOR = float32(1e-25)
"""Added with each update, at no cost, so that a decaying state never becomes subnormal and slow."""
_PREFETCH_AHEAD = 1024
_KEYS_AT_ONCE = 256
TOKENS_AHEAD = 2
# For the value channels that do not fill a vector of `WIDTH`.
_NARROW = WIDTH // 2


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
    states: Grid
    y: Grid
    scale: float
    sequences: Sequences
    outer_size: int
    inner_size: int
    key_size: int
    value_size: int
    columns: int


@inline
def element(grid: Grid, row: int, outer: int, inner: int) -> Floats:
    return at(grid.data, row * grid.row + outer * grid.outer + inner * grid.inner)


@inline
def fill_gates(
    a: Recurrence, token: int, outer: int, inner: int, keys: range, gates: Floats
) -> None:
    log_gate = element(a.log_gate, token, outer, inner)
    if a.log_gate.channel:
        for i in range(len(keys)):
            gates[i] = exp(log_gate[keys.start + i])
    else:
        gate = exp(log_gate[0])
        for i in range(len(keys)):
            gates[i] = gate


@inline
def _advance(
    a: Recurrence, state: Floats, token: int, outer: int, inner: int, is_cold: bool
) -> None:
    q, k = element(a.q, token, outer, inner), element(a.k, token, outer, inner)
    v, y = element(a.v, token, outer, inner), element(a.y, token, outer, inner)
    whole_vectors, scale = a.value_size - a.value_size % WIDTH, float32(a.scale)
    zeros, floor, gates = splat(0, WIDTH), splat(FLOOR, WIDTH), stack_floats(_KEYS_AT_ONCE)

    for top in range(0, a.key_size, _KEYS_AT_ONCE):
        keys = range(top, min(top + _KEYS_AT_ONCE, a.key_size))
        fill_gates(a, token, outer, inner, keys, gates)
        for j in range(0, whole_vectors, WIDTH):
            values, sums = load(at(v, j), zeros), zeros
            for i in keys:
                row = at(state, i * a.value_size + j)
                if is_cold:
                    for line in range(0, WIDTH, CACHE_LINE // 4):
                        prefetch(at(row, _PREFETCH_AHEAD + line))
                written = fma(splat(k[i], WIDTH), values, floor)
                updated = fma(splat(gates[i - top], WIDTH), load(row, zeros), written)
                store(row, updated)
                sums = fma(splat(q[i], WIDTH), updated, sums)
            store(at(y, j), fma(splat(scale, WIDTH), sums, load(at(y, j), zeros) if top else zeros))
        for j in range(whole_vectors, a.value_size, _NARROW):
            count, none = a.value_size - j, splat(0, _NARROW)
            some_values = load_some(at(v, j), count, none)
            some_sums = load_some(at(y, j), count, none) if top else none
            for i in keys:
                row = at(state, i * a.value_size + j)
                if is_cold:
                    for line in range(0, _NARROW, CACHE_LINE // 4):
                        prefetch(at(row, _PREFETCH_AHEAD + line))
                gate, some = splat(gates[i - top], _NARROW), load_some(row, count, none)
                decayed = fma(gate, some, splat(FLOOR, _NARROW))
                some = fma(splat(k[i], _NARROW), some_values, decayed)
                store_some(row, count, some)
                some_sums = fma(splat(q[i] * scale, _NARROW), some, some_sums)
            store_some(at(y, j), count, some_sums)


@inline
def fetch(a: Recurrence, token: int, outer: int, inner: int, lane: int, lanes: int) -> None:
    """A token's inputs and output: rows are too far apart for the processor to see them coming."""
    for grid in a.q, a.k:
        for i in range(0, a.key_size, CACHE_LINE // 4):
            prefetch(at(element(grid, token, outer, inner), i))
    for grid in a.v, a.y:
        for i in range(lane, lane + lanes, CACHE_LINE // 4):
            prefetch(at(element(grid, token, outer, inner), i))
    prefetch(element(a.log_gate, token, outer, inner))


@Kernel
def recurrence(arguments: Any, start: int, stop: int, column: int) -> None:
    """A column is a run of states."""
    a = arguments[0]
    states = a.outer_size * a.inner_size
    for sequence in beginning_in(a.sequences, start, stop):
        first, end = a.sequences.starts[sequence], a.sequences.starts[sequence + 1]
        for index in range(states * column // a.columns, states * (column + 1) // a.columns):
            outer, inner = divmod(index, a.inner_size)
            state = element(a.states, a.sequences.slots[sequence], outer, inner)
            # One state for all the tokens: it stays in the first-level cache.
            for token in range(first, end):
                if token + TOKENS_AHEAD < end:
                    fetch(a, token + TOKENS_AHEAD, outer, inner, 0, a.value_size)
                _advance(a, state, token, outer, inner, token == first)
