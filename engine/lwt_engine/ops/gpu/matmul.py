"""Products of float32 rows with weights, with the norm before them fused in.

`ROWS` is 1 or a tile of 16 or more. With 1, the grid has exactly one program for each row.
With a tile, the grid is that of a bucket, and `count` holds the number of rows that are real.
"""

import triton
import triton.language as tl

from lwt_engine.ops.quantization import BLOCK

_BLOCK = tl.constexpr(BLOCK)
# Where a row's largest input is put before it is cut into halves: near the top of their range.
_HALF_PEAK = tl.constexpr(2.0**14)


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
def tile(axis: tl.constexpr, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's indices along an axis, and which are real. The rest repeat the last."""
    indices = tl.program_id(axis) * BLOCK + tl.arange(0, BLOCK)
    return tl.minimum(indices, size - 1), indices < size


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


@triton.jit
def real_rows(count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.num_programs(0) if ROWS == 1 else tl.load(count)


@triton.jit
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    eps: float,
    residual: tl.tensor,
    gate_bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FIRST_GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_count = real_rows(count, ROWS)
    if tl.program_id(0) * ROWS >= row_count:
        return
    rows, live = tile(0, row_count, ROWS)
    columns, present = tile(1, OUTPUTS, COLUMNS)
    y, _ = product(x + rows * STRIDE, weight, scales, columns, gain, eps, INPUTS, DEPTH)
    places = rows[:, None] * OUTPUTS + columns[None, :]
    if residual is not None:
        y += tl.load(residual + places)
    if gate_bias is not None:
        is_gate = (columns >= FIRST_GATE)[None, :]
        gate = y + tl.load(gate_bias + columns[None, :] - FIRST_GATE, is_gate, other=0.0)
        y = tl.where(is_gate, -softplus(-gate), y)
    tl.store(out + places, y, live[:, None] & present[None, :])


@triton.jit
def take_rows(
    table: tl.tensor,
    scales: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, index = tl.arange(0, BLOCK), tl.load(indices + row)
    values = tl.load(table + index * STRIDE + channels, channels < SIZE).to(tl.float32)
    if scales is not None:
        values *= tl.load(
            scales + index * tl.cdiv(SIZE, _BLOCK) + channels // _BLOCK, channels < SIZE
        )
    tl.store(out + row * SIZE + channels, values, channels < SIZE)
