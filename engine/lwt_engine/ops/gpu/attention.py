"""Paged grouped attention. Keys and values are written first, and read only from the pages.

A sequence with one row has too few queries to fill a GPU, so `attend_split` cuts its context into
splits and `merge_splits` joins them. A longer one goes to `attend_prompt`. A step that holds both
kinds runs all three, and each skips the others' sequences. Every bound is read on the device.
"""

import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.indexing import span
from lwt_engine.ops.gpu.kv_pages import page_layout, position_of, record_write_kv
from lwt_engine.ops.gpu.matmul import MIN_DOT
from lwt_engine.ops.gpu.online_softmax import attend, choose_attention_tile
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.interface import Batch, KVPages

_MAX_SPLITS = 16
_SPLIT_UNIT = 64
"""A split's length is a multiple of this, and so of a tile's keys."""
_UNIT = tl.constexpr(_SPLIT_UNIT)


def record_attention(
    stage: RecordedStage,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    pages: KVPages,
    batch: Batch,
) -> Tensor:
    assert batch.page_table is not None
    layout = page_layout(pages, batch.page_table)
    record_write_kv(stage, k, v, pages, batch, layout)

    heads = q.shape[1] // layout.head_dim
    group = heads // layout.kv_heads
    splits = min(triton.next_power_of_2(triton.cdiv(layout.max_context, _SPLIT_UNIT)), _MAX_SPLITS)
    split_tile = choose_attention_tile(layout, pages.values.dtype, group)
    # The smallest pages give too few keys to share among eight warps.
    prompt_queries, prompt_warps = (64, 8) if layout.page_size > MIN_DOT else (16, 4)
    prompt_tile = choose_attention_tile(layout, pages.values.dtype, prompt_queries)
    out, by_split = stage.arena.empty(*q.shape), (min(len(q), len(batch.slots)), heads, splits)
    partial_results = {
        "split_values": stage.arena.empty(*by_split, layout.head_dim),
        "split_masses": stage.arena.empty(*by_split),
        "split_peaks": stage.arena.empty(*by_split),
    }
    inputs = {
        "q": q,
        "scale": scale,
        "keys": pages.keys,
        "values": pages.values,
        "starts": batch.starts,
        "slots": batch.slots,
        "positions": batch.positions,
        "page_table": batch.page_table,
        "STRIDE": q.stride(0),
        "GROUP": group,
        "PAGES": layout,
        # Loading ahead takes registers that RDNA does not have.
        "num_stages": 1,
    }
    for bucket in stage.buckets:
        sequences = bucket.max_sequences(batch)
        bucket.add(
            attend_split,
            (sequences, layout.kv_heads, splits),
            **inputs,
            **partial_results,
            TILE=split_tile,
        )
        bucket.add(
            merge_splits,
            (sequences, heads),
            **partial_results,
            starts=batch.starts,
            positions=batch.positions,
            out=out,
            PAGES=layout,
            SPLITS=splits,
            CHANNELS=split_tile.channels,
        )
        if bucket.rows > 1 and not batch.is_decode:
            bucket.add(
                attend_prompt,
                (bucket.rows * group // prompt_tile.queries + sequences, layout.kv_heads),
                **inputs,
                out=out,
                TILE=prompt_tile,
                SEQUENCES=len(batch.slots),
                SEQUENCE_BLOCK=triton.next_power_of_2(len(batch.slots)),
                num_warps=prompt_warps,
            )
    return out


@triton.jit
def _split_length(position: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """A short context leaves the later splits empty."""
    return tl.cdiv(position + 1, splits * _UNIT) * _UNIT


@triton.jit
def attend_split(
    q: tl.tensor,
    scale: float,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    split_values: tl.tensor,
    split_masses: tl.tensor,
    split_peaks: tl.tensor,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    PAGES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one split of a sequence, for all the query heads that share a key head."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, end_row = span(starts, sequence)
    if end_row - row != 1:
        return
    position = position_of(positions, row, PAGES)
    length = _split_length(position, tl.num_programs(2))
    if split * length > position:
        return
    members = tl.arange(0, TILE.queries)
    heads = kv_head * GROUP + tl.minimum(members, GROUP - 1)
    recalled, mass, peak = attend(
        queries=q + row * STRIDE + heads * PAGES.head_dim,
        query_positions=tl.broadcast_to(position, members.shape),
        scale=scale,
        keys=keys,
        values=values,
        own_pages=page_table + tl.load(slots + sequence) * PAGES.table_stride,
        kv_head=kv_head,
        first=split * length,
        end=tl.minimum((split + 1) * length, position + 1),
        PAGES=PAGES,
        TILE=TILE,
    )
    places = (sequence * (PAGES.kv_heads * GROUP) + heads[:, None]) * tl.num_programs(2) + split
    live, channels = members[:, None] < GROUP, tl.arange(0, TILE.channels)[None, :]
    tl.store(split_masses + places, mass, live)
    tl.store(split_peaks + places, peak, live)
    is_real = live & (channels < PAGES.head_dim)
    tl.store(split_values + places * PAGES.head_dim + channels, recalled, is_real)


@triton.jit
def merge_splits(
    split_values: tl.tensor,
    split_masses: tl.tensor,
    split_peaks: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    PAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes one query head of a sequence."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, end_row = span(starts, sequence)
    if end_row - row != 1:
        return
    position, splits = position_of(positions, row, PAGES), tl.arange(0, SPLITS)[:, None]
    is_used = splits * _split_length(position, SPLITS) <= position
    places, channels = (sequence * heads + head) * SPLITS + splits, tl.arange(0, CHANNELS)
    is_channel = channels < PAGES.head_dim
    peaks = tl.load(split_peaks + places, is_used, other=-float("inf"))
    shares = tl.exp(peaks - tl.max(peaks))
    mass = tl.sum(shares * tl.load(split_masses + places, is_used, other=0.0))
    parts = split_values + places * PAGES.head_dim + channels[None, :]
    recalled = tl.sum(shares * tl.load(parts, is_used & is_channel[None, :], other=0.0), 0)
    tl.store(out + (row * heads + head) * PAGES.head_dim + channels, recalled / mass, is_channel)


@triton.jit
def attend_prompt(
    q: tl.tensor,
    scale: float,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    PAGES: tl.constexpr,
    TILE: tl.constexpr,
    SEQUENCES: tl.constexpr,
    SEQUENCE_BLOCK: tl.constexpr,
) -> None:
    """A program takes a tile of one sequence's queries for a key head, `GROUP` from each row.

    Each sequence is allowed one tile more than its share of the rows, for its last few queries.
    So where its tiles begin follows from its first row alone, with no running sum.
    """
    index, kv_head = tl.program_id(0), tl.program_id(1)
    sequences = tl.minimum(tl.arange(0, SEQUENCE_BLOCK), SEQUENCES - 1)
    first_tiles = tl.load(starts + sequences).to(tl.int32) * GROUP // TILE.queries + sequences
    sequence = tl.max(tl.where(first_tiles <= index, sequences, 0))
    first_row, end_row = span(starts, sequence)
    first_query = (index - (first_row * GROUP // TILE.queries + sequence)) * TILE.queries
    query_count = (end_row - first_row) * GROUP
    if (end_row - first_row == 1) | (first_query >= query_count):
        return
    numbers = first_query + tl.arange(0, TILE.queries)
    live, numbers = numbers < query_count, tl.minimum(numbers, query_count - 1)
    rows, heads = first_row + numbers // GROUP, kv_head * GROUP + numbers % GROUP
    query_positions = position_of(positions, rows, PAGES)
    recalled, mass, _ = attend(
        queries=q + rows * STRIDE + heads * PAGES.head_dim,
        query_positions=query_positions,
        scale=scale,
        keys=keys,
        values=values,
        own_pages=page_table + tl.load(slots + sequence) * PAGES.table_stride,
        kv_head=kv_head,
        first=0,
        end=tl.max(query_positions) + 1,
        PAGES=PAGES,
        TILE=TILE,
    )
    channels = tl.arange(0, TILE.channels)[None, :]
    places = (rows * (PAGES.kv_heads * GROUP) + heads)[:, None] * PAGES.head_dim + channels
    tl.store(out + places, recalled / mass, live[:, None] & (channels < PAGES.head_dim))
