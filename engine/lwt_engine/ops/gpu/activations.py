"""Functions of one number, for use inside kernels."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """The last term puts back what `1 + small` rounds away, which is all of a short time step."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.log(1 + small) + (small - ((1 + small) - 1)) / (1 + small)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)
