"""Rows of a table, as float32."""

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops import quantization
from lwt_engine.ops.gpu.matmul import Matrix
from lwt_engine.ops.gpu.program import RecordedStage

_BLOCK = tl.constexpr(quantization.BLOCK)


def record_take_rows(stage: RecordedStage, table: Matrix, indices: Tensor) -> Tensor:
    size = table.shape[1]
    out = stage.arena.empty(len(indices), size)
    for bucket in stage.buckets:
        bucket.add(
            take_rows,
            (bucket.rows,),
            table=table.values,
            scales=table.scales,
            indices=indices,
            out=out,
            count=stage.count,
            STRIDE=table.values.stride(0),
            SIZE=size,
            BLOCK=triton.next_power_of_2(size),
        )
    return out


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
