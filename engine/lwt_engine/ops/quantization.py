"""Weights in 8 bits."""

import math

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 64
"""Inputs that share a scale. One scale for a whole output is too coarse for a trained head."""
PEAK = 127
ELEMENTS_AT_ONCE = 1 << 22
"""Of a matrix that is being converted, to bound the memory that its copies take."""
# With the 7 of an integer these fill a float16, so that their product is exact there.
_SCALE_BITS = 4
_MIN_HALF = 2.0**-24


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integers of the same shape, and float16 scales [..., outputs, blocks]."""
    *outer, inputs = weight.shape
    rows, count = weight.reshape(-1, inputs), math.ceil(ELEMENTS_AT_ONCE / inputs)
    integers = rows.new_empty(rows.shape, dtype=torch.int8)
    scales = rows.new_empty(len(rows), math.ceil(inputs / BLOCK), dtype=torch.float16)
    for first in range(0, len(rows), count):
        some = slice(first, first + count)
        integers[some], scales[some] = _quantize_rows(rows[some])
    return integers.view(weight.shape), scales.view(*outer, -1)


def _quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    inputs = weight.shape[-1]
    blocks = torch.unflatten(functional.pad(weight, (0, -inputs % BLOCK)), -1, (-1, BLOCK))
    smallest = blocks.abs().amax(-1).float() / PEAK
    unit = torch.exp2(smallest.frexp().exponent - _SCALE_BITS).clamp_min(_MIN_HALF)
    scales = (smallest / unit).ceil().clamp_min(1) * unit
    integers = (blocks / scales[..., None]).round_().to(torch.int8)
    return integers.flatten(-2)[..., :inputs], scales.half()


def dequantize(integers: Tensor, scales: Tensor) -> Tensor:
    return integers * scales.repeat_interleave(BLOCK, -1)[..., : integers.shape[-1]]
