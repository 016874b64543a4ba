"""The short causal convolution, with each sequence's last inputs in the slot pool."""

from typing import Any, NamedTuple

from lwt_engine.ops.cpu.activations import Function, for_each_activation
from lwt_engine.ops.cpu.intrinsics import at
from lwt_engine.ops.cpu.jit import Floats, KernelFunction, inline
from lwt_engine.ops.cpu.sequences import Sequences, beginning_in


class Convolve(NamedTuple):
    x: Floats
    stride: int
    taps: Floats
    bias: Floats
    states: Floats
    slot_stride: int
    sequences: Sequences
    width: int
    channels: int
    block: int
    out: Floats


@inline
def _input(a: Convolve, recent: Floats, first: int, token: int) -> Floats:
    """Before the sequence's first row, from the pool."""
    if token >= first:
        return at(a.x, token * a.stride)
    return at(recent, (token - first + a.width - 1) * a.channels)


@for_each_activation
def convolve(function: Function) -> KernelFunction:
    def kernel(arguments: Any, start: int, stop: int, column: int) -> None:
        """A column is `block` channels."""
        a = arguments[0]
        low = column * a.block
        size, bias = min(a.block, a.channels - low), at(a.bias, low)
        for sequence in beginning_in(a.sequences, start, stop):
            first, end = a.sequences.starts[sequence], a.sequences.starts[sequence + 1]
            recent = at(a.states, a.sequences.slots[sequence] * a.slot_stride)
            for token in range(first, end):
                out = at(a.out, token * a.channels + low)
                for tap in range(a.width):
                    x = at(_input(a, recent, first, token + tap + 1 - a.width), low)
                    taps = at(a.taps, tap * a.channels + low)
                    if tap == 0:
                        for i in range(size):
                            out[i] = bias[i] + taps[i] * x[i]
                    else:
                        for i in range(size):
                            out[i] += taps[i] * x[i]
                for i in range(size):
                    out[i] = function(out[i])
            for place in range(a.width - 1):
                x = at(_input(a, recent, first, end + place + 1 - a.width), low)
                kept = at(recent, place * a.channels + low)
                for i in range(size):
                    kept[i] = x[i]

    return kernel
