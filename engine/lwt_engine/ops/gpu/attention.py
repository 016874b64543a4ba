"""Softmax attention over a window of keys and values in a sequence's state."""

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.indexing import span
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.interface import Batch


def record_attend(stage: RecordedStage, q_k_v: Tensor, states: Tensor, batch: Batch) -> Tensor:
    window, heads, size = states.shape[2:]
    out = stage.arena.empty(len(q_k_v), heads * size)
    for bucket in stage.buckets:
        bucket.add(
            attend,
            (heads, bucket.max_sequences(batch)),
            q_k_v=q_k_v,
            states=states,
            starts=batch.starts,
            slots=batch.slots,
            positions=batch.positions,
            out=out,
            scale=size**-0.5,
            SLOT_STRIDE=states.stride(0),
            WINDOW=window,
            DIM=heads * size,
            SIZE=size,
            PLACES=triton.next_power_of_2(window),
            CHANNELS=triton.next_power_of_2(size),
        )
    return out


@triton.jit
def attend(
    q_k_v: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    scale: float,
    SLOT_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    DIM: tl.constexpr,
    SIZE: tl.constexpr,
    PLACES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes one head of a whole sequence, with the window in registers."""
    first, end = span(starts, tl.program_id(1))
    if end == first:
        return
    places, present = tl.arange(0, PLACES)[:, None], tl.arange(0, CHANNELS)[None, :] < SIZE
    channels = tl.program_id(0) * SIZE + tl.arange(0, CHANNELS)[None, :]
    cache = states + tl.load(slots + tl.program_id(1)) * SLOT_STRIDE + places * DIM + channels
    filled = (places < tl.load(positions + first)) & present
    keys, values = (
        tl.load(cache, filled, other=0.0),
        tl.load(cache + WINDOW * DIM, filled, other=0.0),
    )
    for token in range(first, end):
        row, position = q_k_v + token * 3 * DIM + channels, tl.load(positions + token)
        key, value = tl.load(row + DIM, present, other=0.0), tl.load(row + 2 * DIM, present)
        keys = tl.where(places == position, key, keys)
        values = tl.where(places == position, value, values)
        here = (places == position) & present
        tl.store(cache, keys, here)
        tl.store(cache + WINDOW * DIM, values, here)
        scores = scale * tl.sum(keys * tl.load(row, present, other=0.0), 1, keep_dims=True)
        scores = tl.where(places <= position, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores))
        recalled = tl.sum(weights * values, 0, keep_dims=True) / tl.sum(weights)
        tl.store(out + token * DIM + channels, recalled, present)
