"""Softmax attention over a window of keys and values in the slot pool."""

from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at
from lwt_engine.ops.cpu.jit import Floats, Indices, Kernel, inline
from lwt_engine.ops.cpu.scalar import exp
from lwt_engine.ops.cpu.sequences import Sequences, beginning_in


class Attend(NamedTuple):
    q_k_v: Floats
    states: Floats
    slot_stride: int
    sequences: Sequences
    positions: Indices
    window: int
    heads: int
    size: int
    out: Floats


@inline
def _recall(a: Attend, q: Floats, keys: Floats, values: Floats, count: int, out: Floats) -> None:
    """In one pass, rescaling the sums whenever a higher score turns up."""
    width, scale = a.heads * a.size, float32(a.size**-0.5)
    best, total = float32(-1e30), float32(0)
    for i in range(a.size):
        out[i] = 0
    for position in range(count):
        score = float32(0)
        for i in range(a.size):
            score += q[i] * keys[position * width + i] * scale
        higher = max(best, score)
        kept, weight, best = exp(best - higher), exp(score - higher), higher
        total = total * kept + weight
        for i in range(a.size):
            out[i] = out[i] * kept + weight * values[position * width + i]
    for i in range(a.size):
        out[i] /= total


@Kernel
def attend(arguments: Any, start: int, stop: int, head: int) -> None:
    a = arguments[0]
    width, offset = a.heads * a.size, head * a.size
    for sequence in beginning_in(a.sequences, start, stop):
        keys = at(a.states, a.sequences.slots[sequence] * a.slot_stride + offset)
        values = at(keys, a.window * width)
        for token in range(a.sequences.starts[sequence], a.sequences.starts[sequence + 1]):
            q, position = at(a.q_k_v, token * 3 * width + offset), a.positions[token]
            for i in range(a.size):
                keys[position * width + i] = q[width + i]
                values[position * width + i] = q[2 * width + i]
            _recall(a, q, keys, values, position + 1, at(a.out, token * width + offset))
