"""Weights in 8 bits."""

import torch
from torch import Tensor

PEAK = 127


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Integers, and a scale for each output."""
    scales = (weight.abs().amax(-1).float() / PEAK).clamp_min(torch.finfo().tiny)
    return (weight / scales[..., None]).round_().to(torch.int8), scales
