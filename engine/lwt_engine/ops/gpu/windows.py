"""The two ops that keep a window of each sequence's past in the slot pool."""

import triton
import triton.language as tl

from lwt_engine.ops.gpu.matmul import tile
from lwt_engine.ops.gpu.recurrence import span
from lwt_engine.ops.gpu.rowwise import silu


@triton.jit
def _inputs(
    x: tl.tensor,
    recent: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Before the sequence's first row, from the pool."""
    new = tl.load(x + tokens * STRIDE, live & (tokens >= first), other=0.0)
    places = tokens - first + WIDTH - 1
    return new + tl.load(recent + places * CHANNELS, live & (tokens < first), other=0.0)


@triton.jit
def convolve(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    pool: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes some channels of a whole sequence, `ROWS` tokens at a time."""
    first, end = span(starts, tl.program_id(1))
    if end == first:
        return
    channels, present = tile(0, CHANNELS, COLUMNS)
    channels, present = channels[None, :], present[None, :]
    x, recent = x + channels, pool + tl.load(slots + tl.program_id(1)) * SLOT_STRIDE + channels
    for start in range(first, end, ROWS):
        tokens = start + tl.arange(0, ROWS)[:, None]
        live = (tokens < end) & present
        total = tl.broadcast_to(tl.load(bias + channels), (ROWS, COLUMNS))
        for tap in tl.static_range(WIDTH):
            earlier = tokens + tap + 1 - WIDTH
            inputs = _inputs(x, recent, earlier, live, first, STRIDE, WIDTH, CHANNELS)
            total += inputs * tl.load(taps + tap * CHANNELS + channels)
        tl.store(out + tokens * CHANNELS + channels, silu(total), live)
    places = tl.arange(0, KEPT)[:, None]
    is_kept = (places < WIDTH - 1) & present
    last = _inputs(x, recent, end + places + 1 - WIDTH, is_kept, first, STRIDE, WIDTH, CHANNELS)
    # Other threads may still be reading what this overwrites.
    tl.debug_barrier()
    tl.store(recent + places * CHANNELS, last, is_kept)


@triton.jit
def attend(
    q_k_v: tl.tensor,
    pool: tl.tensor,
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
    cache = pool + tl.load(slots + tl.program_id(1)) * SLOT_STRIDE + places * DIM + channels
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
