"""A causal convolution, which keeps each sequence's last inputs in its state."""

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.activations import apply
from lwt_engine.ops.gpu.indexing import span, tile
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.interface import Activation, Batch

_CHANNELS_PER_PROGRAM = 64
_TOKENS_AT_ONCE = 32


def record_convolve(
    stage: RecordedStage,
    x: Tensor,
    taps: Tensor,
    bias: Tensor,
    states: Tensor,
    batch: Batch,
    function: Activation | None,
) -> Tensor:
    out, (width, channels) = stage.arena.empty(*x.shape), taps.shape
    for bucket in stage.buckets:
        bucket.add(
            convolve,
            (triton.cdiv(channels, _CHANNELS_PER_PROGRAM), bucket.max_sequences(batch)),
            x=x,
            taps=taps,
            bias=bias,
            states=states,
            starts=batch.starts,
            slots=batch.slots,
            out=out,
            STRIDE=x.stride(0),
            SLOT_STRIDE=states.stride(0),
            WIDTH=width,
            CHANNELS=channels,
            FUNCTION=function,
            KEPT=triton.next_power_of_2(width - 1),
            ROWS=1 if batch.is_decode else _TOKENS_AT_ONCE,
            COLUMNS=_CHANNELS_PER_PROGRAM,
            num_warps=1 if batch.is_decode else 4,
        )
    return out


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
    states: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    FUNCTION: tl.constexpr,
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
    x, recent = x + channels, states + tl.load(slots + tl.program_id(1)) * SLOT_STRIDE + channels
    for start in range(first, end, ROWS):
        tokens = start + tl.arange(0, ROWS)[:, None]
        live = (tokens < end) & present
        total = tl.broadcast_to(tl.load(bias + channels), (ROWS, COLUMNS))
        for tap in tl.static_range(WIDTH):
            earlier = tokens + tap + 1 - WIDTH
            inputs = _inputs(x, recent, earlier, live, first, STRIDE, WIDTH, CHANNELS)
            total += inputs * tl.load(taps + tap * CHANNELS + channels)
        tl.store(out + tokens * CHANNELS + channels, apply(total, FUNCTION), live)
    places = tl.arange(0, KEPT)[:, None]
    is_kept = (places < WIDTH - 1) & present
    last = _inputs(x, recent, end + places + 1 - WIDTH, is_kept, first, STRIDE, WIDTH, CHANNELS)
    # Other threads may still be reading what this overwrites.
    tl.debug_barrier()
    tl.store(recent + places * CHANNELS, last, is_kept)
