"""Products of float32 rows with weights, with the norm before them fused in.

`product` is the body of every kernel that multiplies by a matrix. It takes one row, on the vector
units, or a tile of 16 or more, on the matrix units.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.activations import tanh
from lwt_engine.ops.quantization import BLOCK

MIN_DOT = 16
"""The shortest side that `tl.dot` takes."""

_BLOCK = tl.constexpr(BLOCK)
HALF_PEAK = tl.constexpr(2.0**14)
"""Where a row's largest input is put before `exact_dot`: near the top of float16's range."""


class Matrix(NamedTuple):
    values: Tensor
    scales: Tensor | None = None
    """Of int8 values, as `quantization.py` makes them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


@triton.jit
def exact_dot(x: tl.tensor, w: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + x · w` with float32's accuracy, for float32 `x` of at most `HALF_PEAK`.

    Matrix units take float16, so `x` goes in as two: its rounding and the remainder. With one
    half, near ties would route to other experts.
    """
    if w.dtype == tl.float32:
        # NVIDIA's default, tf32, is inexact, and RDNA lacks it.
        total = tl.dot(x, w, total, input_precision="ieee")
    else:
        rounded = x.to(tl.float16)
        total = tl.dot((x - rounded.to(tl.float32)).to(tl.float16), w, total)
        total = tl.dot(rounded, w, total)
    return total


@triton.jit
def _load(rows: tl.tensor, channels: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return tl.load(rows[:, None] + channels[None, :], channels[None, :] < INPUTS, other=0)


@triton.jit
def _load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    channels: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[outputs, channels], as floats."""
    w = _load(weight + outputs * INPUTS, channels, INPUTS)
    if scales is not None:
        BLOCKS: tl.constexpr = (INPUTS + _BLOCK - 1) // _BLOCK
        w = w.to(tl.float16) * _load(scales + outputs * BLOCKS, channels // _BLOCK, BLOCKS)
    return w


@triton.jit
def _with_gain(
    x: tl.tensor, gain: tl.tensor, channels: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    if gain is not None:
        x *= _load(gain + tl.zeros((x.shape[0],), tl.int32), channels, INPUTS)
    return x


@triton.jit
def _inverse_rms(squares: tl.tensor, eps: float, INPUTS: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / INPUTS + eps)


@triton.jit
def _second_order(normed: tl.tensor) -> tl.tensor:
    z = tanh(normed)
    return 2 * z * z - 1


@triton.jit
def _row_product(
    row: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    gain: tl.tensor,
    eps: float,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHEBYSHEV: tl.constexpr,
) -> tl.tensor:
    """`DEPTH` spans the row, so that all of the weights are in flight before any is needed."""
    channels = tl.arange(0, DEPTH)
    w = _load_weights(weight, scales, outputs, channels, INPUTS)
    # Loaded in the weights' shape, or Triton moves the weights through shared memory to match.
    x = _load(tl.broadcast_to(row, outputs.shape), channels, INPUTS)
    scale = _inverse_rms(x * x, eps, INPUTS)
    x = _with_gain(x, gain, channels, INPUTS)
    if CHEBYSHEV:
        x = _second_order(x * scale)
    return tl.sum(w.to(tl.float32) * x, 1)[None, :], tl.trans(scale)


@triton.jit
def _long_row_product(
    row: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    gain: tl.tensor,
    eps: float,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """For weights that do not fit in registers all at once."""
    products = tl.zeros((outputs.shape[0], DEPTH), tl.float32)
    squares = tl.zeros_like(products)
    for start in range(0, INPUTS, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        w = _load_weights(weight, scales, outputs, channels, INPUTS)
        x = _load(tl.broadcast_to(row, outputs.shape), channels, INPUTS)
        squares += x * x
        products += w.to(tl.float32) * _with_gain(x, gain, channels, INPUTS)
    return tl.sum(products, 1)[None, :], tl.trans(_inverse_rms(squares, eps, INPUTS))


@triton.jit
def _tile_product(
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    gain: tl.tensor,
    eps: float,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHEBYSHEV: tl.constexpr,
) -> tl.tensor:
    """The first pass finds the norm, and how far each row can be stretched within float16."""
    squares = tl.zeros((rows.shape[0], DEPTH), tl.float32)
    peaks = tl.full(squares.shape, 1e-30, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        x = _load(rows, channels, INPUTS)
        squares += x * x
        peaks = tl.maximum(peaks, tl.abs(_with_gain(x, gain, channels, INPUTS)))
    scale = _inverse_rms(squares, eps, INPUTS)
    stretch = HALF_PEAK if CHEBYSHEV else HALF_PEAK / tl.max(peaks, 1, keep_dims=True)

    y = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        w = tl.trans(_load_weights(weight, scales, outputs, channels, INPUTS))
        x = _with_gain(_load(rows, channels, INPUTS), gain, channels, INPUTS)
        if CHEBYSHEV:
            x = _second_order(x * scale)
        y = exact_dot(x * stretch, w, y)
    return y * (1 / stretch), scale


@triton.jit
def product(
    rows: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    gain: tl.tensor,
    eps: float,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHEBYSHEV: tl.constexpr = False,
) -> tl.tensor:
    """`rows`, given as pointers to their first elements, times these `outputs` of a matrix.

    With a `gain` the rows are normed first, and with `CHEBYSHEV` then mapped to `2·tanh² - 1`.
    Also returns each row's inverse RMS, in a shape that broadcasts to the result's.
    """
    if rows.shape[0] > 1:
        y, scale = _tile_product(rows, weight, scales, outputs, gain, eps, INPUTS, DEPTH, CHEBYSHEV)
    elif DEPTH >= INPUTS:
        y, scale = _row_product(rows, weight, scales, outputs, gain, eps, INPUTS, DEPTH, CHEBYSHEV)
    else:
        tl.static_assert(not CHEBYSHEV)
        y, scale = _long_row_product(rows, weight, scales, outputs, gain, eps, INPUTS, DEPTH)
    if gain is not None and not CHEBYSHEV:
        y *= scale
    return y, scale
