"""Kernels that map each row to a row. A program takes `BLOCK` of a row's outputs."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.activations import apply
from lwt_engine.ops.gpu.indexing import tile
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.interface import Activation, Norm

_CHANNELS_PER_PROGRAM = 512


def record_rowwise(
    stage: RecordedStage,
    kernel: Any,
    shape: tuple[int, ...],
    channels_per_program: int = _CHANNELS_PER_PROGRAM,
    **arguments: Any,
) -> Tensor:
    """Make a result of this shape, and supply the four arguments that all these kernels take."""
    out, width = stage.arena.empty(*shape), shape[1]
    for bucket in stage.buckets:
        bucket.add(
            kernel,
            (bucket.rows, triton.cdiv(width, channels_per_program)),
            out=out,
            count=stage.count,
            WIDTH=width,
            BLOCK=triton.next_power_of_2(min(channels_per_program, width)),
            **arguments,
        )
    return out


def record_normalize(stage: RecordedStage, x: Tensor, norm: Norm, size: int) -> Tensor:
    return record_rowwise(
        stage,
        normalize,
        x.shape,
        channels_per_program=size,
        x=x,
        STRIDE=x.stride(0),
        gain=norm.gain,
        eps=norm.eps,
        SIZE=size,
    )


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


def record_activate(stage: RecordedStage, x: Tensor, function: Activation) -> Tensor:
    return record_rowwise(stage, activate, x.shape, x=x, STRIDE=x.stride(0), FUNCTION=function)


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
    values = apply(tl.load(x + row * STRIDE + channels), FUNCTION)
    tl.store(out + row * WIDTH + channels, values, present)


def record_multiply(
    stage: RecordedStage, a: Tensor, b: Tensor, function: Activation | None, residual: Tensor | None
) -> Tensor:
    return record_rowwise(
        stage,
        multiply,
        a.shape,
        a=a,
        A_STRIDE=a.stride(0),
        b=b,
        B_STRIDE=b.expand_as(a).stride(0),
        FUNCTION=function,
        residual=residual,
    )


@triton.jit
def multiply(
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    a: tl.tensor,
    A_STRIDE: tl.constexpr,
    b: tl.tensor,
    B_STRIDE: tl.constexpr,
    FUNCTION: tl.constexpr,
    residual: tl.tensor,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, present = tile(1, WIDTH, BLOCK)
    factors = apply(tl.load(b + row * B_STRIDE + channels), FUNCTION)
    values = tl.load(a + row * A_STRIDE + channels) * factors
    if residual is not None:
        values += tl.load(residual + row * WIDTH + channels)
    tl.store(out + row * WIDTH + channels, values, present)


def record_add_up(stage: RecordedStage, x: Tensor, parts: int, residual: Tensor | None) -> Tensor:
    shape = len(x), x.shape[1] // parts
    return record_rowwise(
        stage, add_up, shape, x=x, STRIDE=x.stride(0), PARTS=parts, residual=residual
    )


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
