"""RoPE."""

from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at, stack_floats
from lwt_engine.ops.cpu.jit import Floats, Indices, Kernel
from lwt_engine.ops.cpu.scalar import cos_and_sin

_PAIRS_AT_ONCE = 128


class Rotate(NamedTuple):
    x: Floats
    stride: int
    positions: Indices
    inverse_frequencies: Floats
    pairs: int
    head_dim: int
    width: int
    out: Floats


@Kernel
def rotate(arguments: Any, start: int, stop: int, _: int) -> None:
    """A row's heads share its cosines and sines."""
    a = arguments[0]
    cos, sin = stack_floats(_PAIRS_AT_ONCE), stack_floats(_PAIRS_AT_ONCE)
    for row in range(start, stop):
        x, out = at(a.x, row * a.stride), at(a.out, row * a.width)
        position = float32(a.positions[row])
        if 2 * a.pairs < a.head_dim:
            for i in range(a.width):
                out[i] = x[i]
        for first in range(0, a.pairs, _PAIRS_AT_ONCE):
            count = min(_PAIRS_AT_ONCE, a.pairs - first)
            for i in range(count):
                cos[i], sin[i] = cos_and_sin(position * a.inverse_frequencies[first + i])
            for channel in range(first, a.width, a.head_dim):
                low, high = at(x, channel), at(x, channel + a.pairs)
                for i in range(count):
                    out[channel + i] = low[i] * cos[i] - high[i] * sin[i]
                for i in range(count):
                    out[channel + a.pairs + i] = high[i] * cos[i] + low[i] * sin[i]
