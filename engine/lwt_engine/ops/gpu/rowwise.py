"""Kernels that map each row to a row. A program takes `BLOCK` of a row's outputs."""

import triton
import triton.language as tl

from lwt_engine.ops.gpu.matmul import softplus, tile


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def normalize(
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    gain: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
) -> None:
    """A program takes one run of `SIZE`."""
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, present = tl.program_id(1) * SIZE + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < SIZE
    values = tl.load(x + row * STRIDE + channels, present, other=0.0)
    scale = tl.rsqrt(tl.sum(values * values) / SIZE + eps)
    tl.store(
        out + row * WIDTH + channels, values * scale * tl.load(gain + channels, present), present
    )


@triton.jit
def activate(
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, present = tile(1, WIDTH, BLOCK)
    values = tl.load(x + row * STRIDE + channels)
    if FUNCTION == "silu":
        values = silu(values)
    elif FUNCTION == "elu+1":
        values = tl.where(values < 0, tl.exp(values), values + 1)
    else:
        values = tl.where(values < 0, 0.0, values)
    tl.store(out + row * WIDTH + channels, values, present)


@triton.jit
def add_up(
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    residual: tl.tensor,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, present = tile(1, WIDTH, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(x + row * STRIDE + part * WIDTH + channels)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + channels)
    tl.store(out + row * WIDTH + channels, total, present)


@triton.jit
def discretize(
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    step: tl.tensor,
    STEP_STRIDE: tl.constexpr,
    bias: tl.tensor,
    rate: tl.tensor,
    min_step: float,
    max_step: float,
    HEADS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, present = tile(1, WIDTH, BLOCK)
    is_gate = channels >= WIDTH - HEADS
    heads = tl.where(is_gate, channels - (WIDTH - HEADS), channels // (WIDTH // HEADS - 1))
    steps = softplus(tl.load(step + row * STEP_STRIDE + heads) + tl.load(bias + heads))
    steps = tl.minimum(tl.maximum(steps, min_step), max_step)
    factors = tl.where(
        is_gate, -tl.load(rate + heads), tl.load(x + row * STRIDE + channels, ~is_gate)
    )
    tl.store(out + row * WIDTH + channels, factors * steps, present)


@triton.jit
def gate(
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    y: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    skip: tl.tensor,
    z: tl.tensor,
    Z_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, present = tile(1, WIDTH, BLOCK)
    skipped = tl.load(skip + channels // SIZE) * tl.load(x + row * STRIDE + channels)
    total = tl.load(y + row * WIDTH + channels) + skipped
    gates = silu(tl.load(z + row * Z_STRIDE + channels))
    tl.store(out + row * WIDTH + channels, total * gates, present)
