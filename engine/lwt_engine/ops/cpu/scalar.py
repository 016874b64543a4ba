"""Float32 functions in plain arithmetic, which LLVM can vectorize where it cannot with libm's."""

from typing import Any

import numpy as np
from numpy import float32

from lwt_engine.ops.cpu.intrinsics import float_from_bits
from lwt_engine.ops.cpu.jit import Floats, inline

_LOG2_E = float32(np.log2(np.e))
# Taylor's series of 2^f, highest power first: within a rounding error for |f| <= 1/2.
_EXP2 = tuple(float32(term) for term in np.cumprod([1, *(np.log(2) / np.arange(1, 8))])[::-1])
# The series of log(1 + t) / s in s², where s = t / (2 + t): within a rounding error for t <= 1.
_LOG1P = tuple(float32(2 / n) for n in range(15, 0, -2))


@inline
def exp(x: Any) -> Any:
    """Exactly 0 below about -87, so never subnormal, and capped at 2^126."""
    power = min(max(x * _LOG2_E, float32(-127)), float32(126))
    whole = np.rint(power)
    fraction, series = power - whole, float32(0)
    for term in _EXP2:
        series = series * fraction + term
    return series * float_from_bits((np.int32(whole) + 127) << 23) if whole > -126 else float32(0)


@inline
def softplus(x: Any) -> Any:
    t = exp(-abs(x))
    s, series = t / (float32(2) + t), float32(0)
    for term in _LOG1P:
        series = series * (s * s) + term
    return max(x, float32(0)) + s * series


@inline
def silu(x: Any) -> Any:
    return x / (float32(1) + exp(min(-x, float32(80))))


@inline
def tanh(x: Any) -> Any:
    return float32(1) - float32(2) / (exp(min(x + x, float32(40))) + float32(1))


@inline
def inverse_rms(x: Floats, size: int, eps: float) -> Any:
    total = float32(0)
    for i in range(size):
        total += x[i] * x[i]
    return float32(1 / np.sqrt(total / size + eps))
