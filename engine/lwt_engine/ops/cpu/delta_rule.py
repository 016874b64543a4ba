"""The delta rule, in place in the slot pool.

Each value channel of a state evolves alone. So a strip of them is read from the pool once, stays
in the first-level cache for all of a sequence's tokens, and is written back once. A token needs
two passes over it: one decays it and recalls `k · S`, and one adds the change and reads `q · S`.
In a prompt, each token's second pass shares a loop with the next one's first.
"""

from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at, prefetch_for_later, stack_floats
from lwt_engine.ops.cpu.jit import Floats, Kernel, inline
from lwt_engine.ops.cpu.recurrence import (
    FLOOR,
    TOKENS_AHEAD,
    Grid,
    Recurrence,
    element,
    fetch,
    fill_gates,
)
from lwt_engine.ops.cpu.target import CACHE_LINE, TALL_WIDTH
from lwt_engine.ops.cpu.vectors import fma, load, load_some, multiply, splat, store, store_some

MAX_KEY_SIZE = 512
_STRIP_FLOATS = MAX_KEY_SIZE * TALL_WIDTH
_HALF_ROW = TALL_WIDTH // 2


class DeltaRule(NamedTuple):
    recurrence: Recurrence
    beta: Grid


@inline
def _recall(row: Any, gate: Any, key: Any, recalled: Any, held: Floats) -> Any:
    """The first pass, for one key channel."""
    decayed = fma(splat(gate, TALL_WIDTH), row, splat(FLOOR, TALL_WIDTH))
    store(held, decayed)
    return fma(splat(key, TALL_WIDTH), decayed, recalled)


@inline
def _update(held: Floats, key: Any, query: Any, change: Any, y: Any) -> tuple[Any, Any]:
    """The second pass, for one key channel."""
    row = fma(splat(key, TALL_WIDTH), change, load(held, y))
    return row, fma(splat(query, TALL_WIDTH), row, y)


@inline
def _fetch_half_row(first: Floats, index: int) -> None:
    for offset in range(0, _HALF_ROW, CACHE_LINE // 4):
        prefetch_for_later(at(first, index * _HALF_ROW + offset))


@inline
def _advance_strip(
    rule: DeltaRule, tokens: range, outer: int, inner: int, lane: int, state: Floats, later: Floats
) -> None:
    """The first and last loops each prefetch half a strip's worth from `later` on."""
    a = rule.recurrence
    strip, gates = stack_floats(_STRIP_FLOATS), stack_floats(MAX_KEY_SIZE)
    keys, count = range(a.key_size), a.value_size - lane
    zeros, scale = splat(0, TALL_WIDTH), splat(float32(a.scale), TALL_WIDTH)
    change = zeros
    for token in tokens:
        if token + TOKENS_AHEAD < tokens.stop:
            fetch(a, token + TOKENS_AHEAD, outer, inner, lane, min(count, TALL_WIDTH))
            prefetch_for_later(element(rule.beta, token + TOKENS_AHEAD, outer, inner))
        fill_gates(a, token, outer, inner, keys, gates)
        k, recalled = element(a.k, token, outer, inner), zeros
        if token == tokens.start:
            for i in keys:
                _fetch_half_row(later, i)
                row = load_some(at(state, i * a.value_size + lane), count, zeros)
                recalled = _recall(row, gates[i], k[i], recalled, at(strip, i * TALL_WIDTH))
        else:
            last_q, y = element(a.q, token - 1, outer, inner), zeros
            last_k = element(a.k, token - 1, outer, inner)
            for i in keys:
                held = at(strip, i * TALL_WIDTH)
                row, y = _update(held, last_k[i], last_q[i], change, y)
                recalled = _recall(row, gates[i], k[i], recalled, held)
            store_some(at(element(a.y, token - 1, outer, inner), lane), count, multiply(scale, y))
        v = load_some(at(element(a.v, token, outer, inner), lane), count, zeros)
        beta = element(rule.beta, token, outer, inner)[0]
        change = multiply(splat(beta, TALL_WIDTH), fma(splat(-1, TALL_WIDTH), recalled, v))

    last = tokens.stop - 1
    q, k, y = element(a.q, last, outer, inner), element(a.k, last, outer, inner), zeros
    for i in keys:
        _fetch_half_row(later, a.key_size + i)
        row, y = _update(at(strip, i * TALL_WIDTH), k[i], q[i], change, y)
        store_some(at(state, i * a.value_size + lane), count, row)
    store_some(at(element(a.y, last, outer, inner), lane), count, multiply(scale, y))


@inline
def _state(a: Recurrence, column: int) -> Floats:
    sequence, index = divmod(column, a.columns)
    outer, inner = divmod(index, a.inner_size)
    return element(a.states, a.sequences.slots[sequence], outer, inner)


@Kernel
def delta_rule(arguments: Any, _start: int, rows: int, column: int) -> None:
    """A column is one state of one sequence, with all its rows."""
    rule = arguments[0]
    a = rule.recurrence
    sequence, index = divmod(column, a.columns)
    tokens = range(a.sequences.starts[sequence], min(a.sequences.starts[sequence + 1], rows))
    if len(tokens) == 0:
        return
    outer, inner = divmod(index, a.inner_size)
    # A thread takes columns in order, so the next one's state can arrive meanwhile.
    last_column = min(rows, a.sequences.max_num_seqs) * a.columns - 1
    state, next_state = _state(a, column), _state(a, min(column + 1, last_column))
    for lane in range(0, a.value_size, TALL_WIDTH):
        _advance_strip(rule, tokens, outer, inner, lane, state, at(next_state, lane * a.key_size))
