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


@triton.jit
def apply(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """`FUNCTION` is an `Activation` or None. NaN stays NaN, which `tl.maximum` would not ensure."""
    if FUNCTION == "silu":
        x = silu(x)
    elif FUNCTION == "sigmoid":
        x = tl.sigmoid(x)
    elif FUNCTION == "elu+1":
        x = tl.where(x < 0, tl.exp(x), x + 1)
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(FUNCTION is None)
    return x
