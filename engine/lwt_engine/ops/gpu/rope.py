"""Rotary position embeddings."""

import math

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.indexing import tile
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.gpu.rowwise import record_rowwise

_TURN = tl.constexpr(math.tau)


def record_rotate(
    stage: RecordedStage, x: Tensor, positions: Tensor, inverse_frequencies: Tensor, head_dim: int
) -> Tensor:
    return record_rowwise(
        stage,
        rotate,
        x.shape,
        x=x,
        STRIDE=x.stride(0),
        positions=positions,
        inverse_frequencies=inverse_frequencies,
        HEAD_DIM=head_dim,
        PAIRS=len(inverse_frequencies),
    )


@triton.jit
def _without_whole_turns(angles: tl.tensor) -> tl.tensor:
    """A GPU's own sine may reduce its argument in float32, which is 0.01 off at large angles."""
    turns = angles.to(tl.float64) * tl.full((), 1 / _TURN, tl.float64)
    return (turns - tl.floor(turns + 0.5)).to(tl.float32) * _TURN


@triton.jit
def rotate(
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    positions: tl.tensor,
    inverse_frequencies: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels, present = tile(1, WIDTH, BLOCK)
    within_head = channels % HEAD_DIM
    is_first, is_turned = within_head < PAIRS, within_head < 2 * PAIRS
    inputs = x + row * STRIDE + channels
    own = tl.load(inputs)
    partner = tl.load(inputs + tl.where(is_first, PAIRS, -PAIRS), is_turned, other=0.0)
    frequencies = tl.load(inverse_frequencies + within_head % PAIRS)
    angles = _without_whole_turns(tl.load(positions + row).to(tl.float32) * frequencies)
    turned = own * tl.cos(angles) + tl.where(is_first, -partner, partner) * tl.sin(angles)
    tl.store(out + row * WIDTH + channels, tl.where(is_turned, turned, own), present)
