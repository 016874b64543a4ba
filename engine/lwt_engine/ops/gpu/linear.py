"""A matrix product, with the norm before it and the residual and log gates after it fused in.

`ROWS` is 1 or a tile of 16 or more. With 1, the grid has exactly one program for each row.
With a tile, the grid is that of a bucket, and `count` holds the number of rows that are real.
"""

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.activations import softplus
from lwt_engine.ops.gpu.indexing import tile
from lwt_engine.ops.gpu.matmul import Matrix, product
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.gpu.tiles import choose_tile
from lwt_engine.ops.interface import Norm


def record_linear(
    stage: RecordedStage,
    x: Tensor,
    weight: Matrix,
    norm: Norm | None,
    residual: Tensor | None,
    gate_bias: Tensor | None,
) -> Tensor:
    outputs, inputs = weight.shape
    out = stage.arena.empty(len(x), outputs)
    for bucket in stage.buckets:
        shape = choose_tile(bucket, weight.values)
        bucket.add(
            linear,
            shape.grid(bucket.rows, outputs),
            x=x,
            weight=weight.values,
            scales=weight.scales,
            gain=None if norm is None else norm.gain,
            eps=0.0 if norm is None else norm.eps,
            residual=residual,
            gate_bias=gate_bias,
            out=out,
            count=stage.count,
            STRIDE=x.stride(0),
            INPUTS=inputs,
            OUTPUTS=outputs,
            FIRST_GATE=outputs if gate_bias is None else outputs - len(gate_bias),
            **shape._asdict(),
        )
    return out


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
    row_count = tl.num_programs(0) if ROWS == 1 else tl.load(count)
    if tl.program_id(0) * ROWS >= row_count:
        return
    rows, live = tile(0, row_count, ROWS)
    columns, present = tile(1, OUTPUTS, COLUMNS)
    outputs = columns.to(tl.int64) if OUTPUTS * INPUTS >= 2**31 else columns
    y, _ = product(x + rows * STRIDE, weight, scales, outputs, gain, eps, INPUTS, DEPTH)
    places = rows[:, None] * OUTPUTS + columns[None, :]
    if residual is not None:
        y += tl.load(residual + places)
    if gate_bias is not None:
        is_gate = (columns >= FIRST_GATE)[None, :]
        gate = y + tl.load(gate_bias + columns[None, :] - FIRST_GATE, is_gate, other=0.0)
        y = tl.where(is_gate, -softplus(-gate), y)
    tl.store(out + places, y, live[:, None] & present[None, :])
