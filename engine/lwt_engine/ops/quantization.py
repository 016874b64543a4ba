"""Weights in 8 bits."""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 64
"""Inputs that share a scale. One scale for a whole output is too coarse for a trained head."""
PEAK = 127
# With the 7 of an integer these fill a float16, so that their product is exact there.
_SCALE_BITS = 4
_MIN_HALF = 2.0**-24


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integers of the same shape, and float16 scales [..., outputs, blocks]."""
    inputs = weight.shape[-1]
    blocks = torch.unflatten(functional.pad(weight, (0, -inputs % BLOCK)), -1, (-1, BLOCK))
    smallest = blocks.abs().amax(-1).float() / PEAK
    unit = torch.exp2(smallest.frexp().exponent - _SCALE_BITS).clamp_min(_MIN_HALF)
    scales = (smallest / unit).ceil().clamp_min(1) * unit
    integers = (blocks / scales[..., None]).round_().to(torch.int8)
    return integers.flatten(-2)[..., :inputs], scales.half()


def dequantize(integers: Tensor, scales: Tensor) -> Tensor:
    return integers * scales.repeat_interleave(BLOCK, -1)[..., : integers.shape[-1]]
