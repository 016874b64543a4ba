"""What a state-space layer does to each row before and after its recurrence."""

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.activations import silu, softplus
from lwt_engine.ops.gpu.indexing import tile
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.gpu.rowwise import record_rowwise
from lwt_engine.ops.interface import TimeSteps


def record_discretize(
    stage: RecordedStage, x: Tensor | None, step: Tensor, steps: TimeSteps
) -> Tensor:
    heads = step.shape[1]
    return record_rowwise(
        stage,
        discretize,
        (len(step), heads if x is None else x.shape[1] + heads),
        x=x,
        STRIDE=0 if x is None else x.stride(0),
        step=step,
        STEP_STRIDE=step.stride(0),
        bias=steps.bias,
        rate=steps.rate,
        min_step=float(steps.min_step),
        max_step=float(steps.max_step),
        HEADS=heads,
    )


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
    if x is None:
        heads, factors = channels, -tl.load(rate + channels)
    else:
        is_gate = channels >= WIDTH - HEADS
        heads = tl.where(is_gate, channels - (WIDTH - HEADS), channels // (WIDTH // HEADS - 1))
        inputs = tl.load(x + row * STRIDE + channels, ~is_gate)
        factors = tl.where(is_gate, -tl.load(rate + heads), inputs)
    steps = softplus(tl.load(step + row * STEP_STRIDE + heads) + tl.load(bias + heads))
    steps = tl.minimum(tl.maximum(steps, min_step), max_step)
    tl.store(out + row * WIDTH + channels, factors * steps, present)


def record_gate(stage: RecordedStage, y: Tensor, x: Tensor, skip: Tensor, z: Tensor) -> Tensor:
    return record_rowwise(
        stage,
        gate,
        y.shape,
        y=y,
        x=x,
        STRIDE=x.stride(0),
        skip=skip,
        z=z,
        Z_STRIDE=z.stride(0),
        SIZE=y.shape[1] // len(skip),
    )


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
