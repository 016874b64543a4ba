"""How a kernel finds a sequence's keys and values, and the kernel that writes them."""

from typing import Annotated, Any, NamedTuple

import torch
from numba import types
from numba.extending import overload

from lwt_engine.ops.cpu.intrinsics import at, bits_at
from lwt_engine.ops.cpu.jit import Counts, Floats, Indices, Kernel, inline
from lwt_engine.ops.cpu.scalar import to_half
from lwt_engine.ops.cpu.sequences import Sequences, overlapping, rows_within
from lwt_engine.ops.interface import Batch, KVPages

Stored = Annotated[Any, torch.float16, torch.float32]


class Pages(NamedTuple):
    keys: Stored
    values: Stored
    keys_stride: int
    values_stride: int
    heads: int
    page_size: int
    head_dim: int
    table: Counts
    table_stride: int
    max_pages: int
    sequences: Sequences
    positions: Indices

    @classmethod
    def of(cls, pages: KVPages, batch: Batch) -> "Pages":
        assert batch.page_table is not None
        _, heads, page_size, head_dim = pages.values.shape
        return cls(
            keys=pages.keys,
            values=pages.values,
            keys_stride=pages.keys.stride(0),
            values_stride=pages.values.stride(0),
            heads=heads,
            page_size=page_size,
            head_dim=head_dim,
            table=batch.page_table,
            table_stride=batch.page_table.stride(0),
            max_pages=batch.page_table.shape[1],
            sequences=Sequences.of(batch),
            positions=batch.positions,
        )


@inline
def locate(p: Pages, sequence: int, head: int, position: int) -> tuple[Stored, Stored]:
    """Where a token's key and value begin. The key's channels are `page_size` apart."""
    index, place = divmod(position, p.page_size)
    # A sequence that has ended runs on in the scratch slot, perhaps past the table's end.
    page = p.table[p.sequences.slots[sequence] * p.table_stride + min(index, p.max_pages - 1)]
    first = head * p.page_size * p.head_dim
    key = at(p.keys, page * p.keys_stride + first + place)
    return key, at(p.values, page * p.values_stride + first + place * p.head_dim)


def _convert(x: Floats, size: int, out: Stored) -> None:
    """Replaced in kernels by the one for the pages' type."""


@overload(_convert, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _convert_by_type(x: Any, size: Any, out: Any) -> Any:
    def to_floats(x: Any, size: Any, out: Any) -> None:
        for i in range(size):
            out[i] = x[i]

    def to_halves(x: Any, size: Any, out: Any) -> None:
        bits = bits_at(x)
        for i in range(size):
            out[i] = to_half(bits[i])

    return to_floats if out.dtype == types.float32 else to_halves


class WritePages(NamedTuple):
    k: Floats
    k_stride: int
    v: Floats
    v_stride: int
    pages: Pages


@Kernel
def write_pages(arguments: Any, start: int, stop: int, head: int) -> None:
    a = arguments[0]
    p = a.pages
    for sequence in overlapping(p.sequences, start, stop):
        for row in rows_within(p.sequences, sequence, start, stop):
            key, value = locate(p, sequence, head, p.positions[row])
            # The key passes through the value's place, where converting it vectorizes.
            _convert(at(a.k, row * a.k_stride + head * p.head_dim), p.head_dim, value)
            for i in range(p.head_dim):
                key[i * p.page_size] = value[i]
            _convert(at(a.v, row * a.v_stride + head * p.head_dim), p.head_dim, value)
