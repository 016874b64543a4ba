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
# Where a row's largest input is put before it is cut into halves: near the top of their range.
_HALF_PEAK = tl.constexpr(2.0**14)


class Matrix(NamedTuple):
    values: Tensor
    scales: Tensor | None = None
    """Of int8 values, as `quantization.py` makes them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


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
    """Matrix units take float16, so each input goes in as two: its rounding and the remainder.

    That keeps float32's accuracy. With one half, near ties would route to other experts.
    """
    squares = tl.zeros((rows.shape[0], DEPTH), tl.float32)
    peaks = tl.full(squares.shape, 1e-30, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        x = _load(rows, channels, INPUTS)
        squares += x * x
        peaks = tl.maximum(peaks, tl.abs(_with_gain(x, gain, channels, INPUTS)))
    scale = _inverse_rms(squares, eps, INPUTS)
    stretch = _HALF_PEAK if CHEBYSHEV else _HALF_PEAK / tl.max(peaks, 1, keep_dims=True)

    y = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        w = tl.trans(_load_weights(weight, scales, outputs, channels, INPUTS))
        x = _with_gain(_load(rows, channels, INPUTS), gain, channels, INPUTS)
        if CHEBYSHEV:
            x = _second_order(x * scale)
        x *= stretch
        if w.dtype == tl.float32:
            y = tl.dot(x, w, y, input_precision="ieee")
        else:
            rounded = x.to(tl.float16)
            y = tl.dot((x - rounded.to(tl.float32)).to(tl.float16), w, y)
            y = tl.dot(rounded, w, y)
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
    if rows.shape[0] == 1:
        y, scale = _row_product(rows, weight, scales, outputs, gain, eps, INPUTS, DEPTH, CHEBYSHEV)
    else:
        y, scale = _tile_product(rows, weight, scales, outputs, gain, eps, INPUTS, DEPTH, CHEBYSHEV)
    if gain is not None and not CHEBYSHEV:
        y *= scale
    return y, scale
