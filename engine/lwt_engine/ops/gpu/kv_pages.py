"""Where keys and values lie in their pages, and the kernel that writes them there."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.indexing import tile
from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.interface import Batch, KVPages

_CHANNELS_PER_PROGRAM = 512


class PageLayout(NamedTuple):
    """The kernels take it as the constant `PAGES`."""

    kv_heads: int
    head_dim: int
    page_size: int
    key_stride: int
    value_stride: int
    """From one page to the next."""
    table_stride: int
    max_context: int
    """The tokens that a row of the page table spans."""


def page_layout(pages: KVPages, page_table: Tensor) -> PageLayout:
    _, kv_heads, page_size, head_dim = pages.values.shape
    return PageLayout(
        kv_heads=kv_heads,
        head_dim=head_dim,
        page_size=page_size,
        key_stride=pages.keys.stride(0),
        value_stride=pages.values.stride(0),
        table_stride=page_table.stride(0),
        max_context=page_table.shape[1] * page_size,
    )


def record_write_kv(
    stage: RecordedStage, k: Tensor, v: Tensor, pages: KVPages, batch: Batch, layout: PageLayout
) -> None:
    width = k.shape[1]
    block = min(triton.next_power_of_2(width), _CHANNELS_PER_PROGRAM)
    for bucket in stage.buckets:
        bucket.add(
            write_kv,
            (bucket.rows, triton.cdiv(width, block)),
            k=k,
            v=v,
            keys=pages.keys,
            values=pages.values,
            starts=None if batch.is_decode else batch.starts,
            slots=batch.slots,
            positions=batch.positions,
            page_table=batch.page_table,
            count=stage.count,
            K_STRIDE=k.stride(0),
            V_STRIDE=v.stride(0),
            PAGES=layout,
            LARGEST=torch.finfo(pages.values.dtype).max,
            SEQUENCES=len(batch.slots),
            SEQUENCE_BLOCK=triton.next_power_of_2(len(batch.slots)),
            BLOCK=block,
        )


@triton.jit
def position_of(positions: tl.tensor, rows: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    """A sequence that has ended runs on in the scratch slot, maybe past the end of the table."""
    return tl.minimum(tl.load(positions + rows).to(tl.int32), PAGES.max_context - 1)


@triton.jit
def page_of(own_pages: tl.tensor, position: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    """In 64 bits, as a pool may hold more than 2**31 elements."""
    return tl.load(own_pages + position // PAGES.page_size).to(tl.int64)


@triton.jit
def _saturate(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.clamp(x, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def write_kv(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    count: tl.tensor,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    PAGES: tl.constexpr,
    LARGEST: tl.constexpr,
    SEQUENCES: tl.constexpr,
    SEQUENCE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes `BLOCK` channels of a row. With no `starts`, each sequence has one row."""
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    if starts is None:
        sequence = row
    else:
        sequences = tl.minimum(tl.arange(0, SEQUENCE_BLOCK), SEQUENCES - 1)
        sequence = tl.max(tl.where(tl.load(starts + sequences) <= row, sequences, 0))
    position = position_of(positions, row, PAGES)
    page = page_of(page_table + tl.load(slots + sequence) * PAGES.table_stride, position, PAGES)
    place = position % PAGES.page_size
    channels, present = tile(1, PAGES.kv_heads * PAGES.head_dim, BLOCK)
    key = _saturate(tl.load(k + row * K_STRIDE + channels), LARGEST)
    value = _saturate(tl.load(v + row * V_STRIDE + channels), LARGEST)
    tl.store(keys + page * PAGES.key_stride + channels * PAGES.page_size + place, key, present)
    heads, within_head = channels // PAGES.head_dim, channels % PAGES.head_dim
    offsets = (heads * PAGES.page_size + place) * PAGES.head_dim + within_head
    tl.store(values + page * PAGES.value_stride + offsets, value, present)
