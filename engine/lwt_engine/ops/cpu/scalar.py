"""Float32 functions in plain arithmetic, which LLVM can vectorize where it cannot with libm's."""

import math
from typing import Any

import numpy as np
from numpy import float32, float64, int32, uint32

from lwt_engine.ops.cpu.intrinsics import bits_at, float_from_bits
from lwt_engine.ops.cpu.jit import Floats, inline

MASKED = float32(-1e30)
"""A score that gets no weight. The kernels are compiled on the promise of no infinities."""

_LOG2_E = float32(np.log2(np.e))
# Taylor's series of 2^f, highest power first: within a rounding error for |f| <= 1/2.
_EXP2 = tuple(float32(term) for term in np.cumprod([1, *(np.log(2) / np.arange(1, 8))])[::-1])
# The series of log(1 + t) / s in s², where s = t / (2 + t): within a rounding error for t <= 1.
_LOG1P = tuple(float32(2 / n) for n in range(15, 0, -2))
# Taylor's series of cos x and sin(x) / x in x²: within 1e-9 for |x| <= π.
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(10, -1, -1))
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1))

_INFINITY_BITS, _MAX_HALF_BITS, _MIN_NORMAL_HALF_BITS = (
    int(float32(size).view(int32)) for size in (math.inf, 65504, 2.0**-14)
)
_HALF_NAN = 0x7E00


@inline
def exp(x: Any) -> Any:
    """Exactly 0 below about -87, so never subnormal, and capped at 2^126."""
    power = min(max(x * _LOG2_E, float32(-127)), float32(126))
    whole = np.rint(power)
    fraction, series = power - whole, float32(0)
    for term in _EXP2:
        series = series * fraction + term
    return series * float_from_bits((int32(whole) + 127) << 23) if whole > -126 else float32(0)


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
def sigmoid(x: Any) -> Any:
    return float32(1) / (float32(1) + exp(min(-x, float32(80))))


@inline
def cos_and_sin(angle: Any) -> tuple[Any, Any]:
    """In float64, which keeps all of a large angle's digits as whole turns are taken away."""
    turns = float64(angle) / math.tau
    x, cos, sin = (turns - np.rint(turns)) * math.tau, 0.0, 0.0
    for term in _COS:
        cos = cos * (x * x) + term
    for term in _SIN:
        sin = sin * (x * x) + term
    return float32(cos), float32(x * sin)


@inline
def to_half(bits: Any) -> Any:
    """A float32's bits as the nearest finite float16's, or NaN's. Not every processor can."""
    size = int32(bits & 0x7FFF_FFFF)
    # Correct the exponent's bias, and round the 13 bits that go to the nearest even.
    normal = int32(min(size, int32(_MAX_HALF_BITS)) - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    small = float_from_bits(min(size, int32(_MIN_NORMAL_HALF_BITS)))
    half = normal if size >= _MIN_NORMAL_HALF_BITS else int32(np.rint(small * float32(2**24)))
    return (bits >> 16 & 0x8000) | (half if size <= _INFINITY_BITS else _HALF_NAN)


@inline
def tanh(x: Any) -> Any:
    return float32(1) - float32(2) / (exp(min(x + x, float32(40))) + float32(1))


@inline
def inverse_rms(x: Floats, size: int, eps: float) -> Any:
    total = float32(0)
    for i in range(size):
        total += x[i] * x[i]
    return float32(1 / np.sqrt(total / size + eps))


@inline
def greatest(x: Floats, size: int) -> Any:
    """By the bits, which LLVM vectorizes. Those of negative floats sort backwards."""
    bits = bits_at(x)
    highest, lowest = int32(bits[0]), uint32(bits[0])
    for i in range(size):
        highest, lowest = max(highest, bits[i]), min(lowest, uint32(bits[i]))
    return float_from_bits(highest if highest >= 0 else int32(lowest))
