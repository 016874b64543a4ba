"""The loop of the attention kernels: a tile of queries against one head's paged keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from lwt_engine.ops.gpu.kv_pages import PageLayout, page_of
from lwt_engine.ops.gpu.matmul import HALF_PEAK, MIN_DOT, exact_dot


class AttentionTile(NamedTuple):
    """The kernels take it as the constant `TILE`."""

    queries: int
    keys: int
    """They divide a page."""
    channels: int
    """`head_dim`, padded."""
    depth: int
    """Channels of the queries that are in registers at a time. On RDNA, 256 would fill them all."""


def choose_attention_tile(layout: PageLayout, dtype: torch.dtype, queries: int) -> AttentionTile:
    """About the largest that does not spill on RDNA."""
    queries = max(triton.next_power_of_2(queries), MIN_DOT)
    channels = max(triton.next_power_of_2(layout.head_dim), MIN_DOT)
    if dtype == torch.float32:
        return AttentionTile(queries, keys=MIN_DOT, channels=channels, depth=MIN_DOT)
    keys = 64 if queries == MIN_DOT and channels <= 128 else 32
    return AttentionTile(queries, min(keys, layout.page_size), channels, depth=min(channels, 32))


@triton.jit
def _scores(
    queries: tl.tensor,
    stretch: tl.tensor,
    keys: tl.tensor,
    is_written: tl.tensor,
    PAGES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    total = tl.full((TILE.queries, TILE.keys), 0, tl.float32)
    for start in range(0, PAGES.head_dim, TILE.depth):
        channels = start + tl.arange(0, TILE.depth)
        is_channel = channels < PAGES.head_dim
        query = tl.load(queries[:, None] + channels[None, :], is_channel[None, :], other=0.0)
        places = channels[:, None] * PAGES.page_size + tl.arange(0, TILE.keys)[None, :]
        key = tl.load(keys + places, is_channel[:, None] & is_written[None, :], other=0.0)
        total = exact_dot(query * stretch, key, total)
    return total


@triton.jit
def attend(
    queries: tl.tensor,
    query_positions: tl.tensor,
    scale: float,
    keys: tl.tensor,
    values: tl.tensor,
    own_pages: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    PAGES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Each query, given as a pointer, over those of the positions `first:end` up to its own.

    `first` is a multiple of `TILE.keys` that every query sees. Returns the weighted sum of the
    values, the sum of the weights, and the largest score, whose weight is 1.
    """
    channels, order = tl.arange(0, TILE.channels)[None, :], tl.arange(0, TILE.keys)
    is_channel = channels < PAGES.head_dim
    sizes = tl.abs(tl.load(queries[:, None] + channels, is_channel, other=0.0))
    stretch = HALF_PEAK / tl.maximum(tl.max(sizes, 1, keep_dims=True), 1e-20)
    head_offset = kv_head * (PAGES.page_size * PAGES.head_dim)

    recalled = tl.full((TILE.queries, TILE.channels), 0, tl.float32)
    mass = tl.full((TILE.queries, 1), 0, tl.float32)
    peak = tl.full(mass.shape, -float("inf"), tl.float32)
    # Only the last tile has places to mask. A mask along the keys makes each a load of its own.
    whole_tiles = end // TILE.keys
    for IS_LAST in tl.static_range(2):
        for index in range(
            whole_tiles if IS_LAST else first // TILE.keys,
            tl.cdiv(end, TILE.keys) if IS_LAST else whole_tiles,
        ):
            start = index * TILE.keys
            is_written = start + order < end if IS_LAST else tl.full(order.shape, True, tl.int1)
            page, place = page_of(own_pages, start, PAGES), start % PAGES.page_size
            own_keys = keys + page * PAGES.key_stride + head_offset + place
            scores = _scores(queries, stretch, own_keys, is_written, PAGES, TILE)
            is_seen = start + order[None, :] <= query_positions[:, None]
            scores = tl.where(is_seen, scores * (scale / stretch), -float("inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            weights, kept = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
            mass, peak = kept * mass + tl.sum(weights, 1, keep_dims=True), new_peak
            own_values = values + page * PAGES.value_stride + head_offset
            places = (place + order[:, None]) * PAGES.head_dim + channels
            value = tl.load(own_values + places, is_written[:, None] & is_channel, other=0.0)
            recalled = exact_dot(weights * HALF_PEAK, value, kept * recalled)
    return recalled * (1 / HALF_PEAK), mass, peak
