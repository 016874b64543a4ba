"""Rows times a panel of weights, with the sums in registers.

Every output is summed in the same order whatever the tile, so a row's result does not depend
on the rows beside it.
"""

import math
from typing import Annotated, Any, NamedTuple

import torch
from numba import types
from numba.extending import overload
from numpy import float32

from lwt_engine.ops.cpu.integers import (
    BLOCK_BYTES,
    BLOCK_WORDS,
    DOTS,
    GROUP,
    add_dots,
    begin_dots,
    end_dots,
    store_block,
)
from lwt_engine.ops.cpu.intrinsics import at, is_null, prefetch, prefetch_for_later, stack_floats
from lwt_engine.ops.cpu.jit import Counts, Floats, Indices, Kernel, Weights, inline
from lwt_engine.ops.cpu.panels import Panels
from lwt_engine.ops.cpu.scalar import inverse_rms
from lwt_engine.ops.cpu.target import CACHE_LINE, TALL_WIDTH, TILE_ROWS, WIDTH
from lwt_engine.ops.cpu.vectors import (
    add,
    add_outer,
    lanes_of,
    load,
    load_tile,
    multiply,
    splat,
    store,
    store_tile,
)
from lwt_engine.ops.quantization import BLOCK

MAX_ROWS = 11 * TILE_ROWS
"""Of a cell, unless the weights are a stack."""
_CELL_FLOATS = MAX_ROWS * WIDTH
# A cell's tiles all read one slice of a panel while they fetch the next. Both must fit in a
# second-level cache.
_MAX_SLICE_BYTES = 256 << 10
_PREFETCH_BYTES = 8192


class Product(NamedTuple):
    x: Annotated[Any, torch.float32, torch.int32]
    """Floats, or for int8 weights the blocks that `round_rows` makes."""
    stride: int
    weight: Weights
    panel_size: int
    slice_size: int
    """A deep panel is read in slices of its inputs. Of a stack, this must be `panel_size`."""
    outputs: int
    residual: Floats
    """Null, or dense like `out`."""
    out: Floats
    bounds: Indices = None
    """Of a stack: matrix `m` takes rows `bounds[m]:bounds[m + 1]`."""
    matrices: int = 1


def slice_size(weight: Panels) -> int:
    """For slices of whole blocks and near-equal depth."""
    if weight.data.ndim > 2:
        return weight.size
    block = BLOCK_BYTES if weight.data.dtype == torch.int8 else BLOCK * WIDTH
    slices = math.ceil(weight.size * weight.data.element_size() / _MAX_SLICE_BYTES)
    return min(math.ceil(weight.size / slices / block) * block, weight.size)


class Slice(NamedTuple):
    panel: Weights
    start: int
    size: int


class Later(NamedTuple):
    """Weights to prefetch on the way, so that their turn need not wait for memory."""

    first: Weights
    per_input: int


def _sums(tile: Any, a: Product, row: int, part: Slice, lane: int, later: Later) -> Any:
    """Of a panel's lanes from `lane` on. Replaced in kernels by the one for the weights' type."""


@overload(_sums, jit_options={"forceinline": True, "fastmath": True})  # type: ignore[untyped-decorator]
def _sums_by_type(tile: Any, a: Any, row: Any, part: Any, lane: Any, later: Any) -> Any:
    dtype = part[0].dtype
    line, ahead = (8 * size // dtype.bitwidth for size in (CACHE_LINE, _PREFETCH_BYTES))
    lanes, is_streaming = tile.dtype.lanes, tile.count <= 3

    def of_floats(tile: Any, a: Any, row: Any, part: Any, lane: Any, later: Any) -> Any:
        x, weights = at(a.x, row * a.stride + part.start // WIDTH), at(part.panel, part.start)
        for i in range(part.size // WIDTH):
            own = at(weights, i * WIDTH + lane)
            for offset in range(0, lanes, line):
                prefetch(at(own, ahead + offset))
            if not is_streaming:
                prefetch_for_later(at(later.first, i * later.per_input))
            tile = add_outer(tile, at(x, i), a.stride, load(own, tile[0]))
        return tile

    def of_integers(tile: Any, a: Any, row: Any, part: Any, lane: Any, later: Any) -> Any:
        x = at(a.x, row * a.stride + part.start // BLOCK_BYTES * BLOCK_WORDS)
        weights, fetched = at(part.panel, part.start), later.first
        for _ in range(part.size // BLOCK_BYTES):
            dots = begin_dots(tile, x, a.stride)
            for i in range(DOTS):
                own = at(weights, (i * WIDTH + lane) * GROUP)
                for offset in range(0, lanes * GROUP, line):
                    prefetch(at(own, ahead + offset))
                if not is_streaming:
                    prefetch_for_later(fetched)
                dots = add_dots(dots, at(x, i), a.stride, own)
                fetched = at(fetched, GROUP * later.per_input)
            scales = at(weights, BLOCK * WIDTH + 2 * lane)
            for offset in range(0, 2 * lanes, line):
                prefetch(at(scales, ahead + offset))
            tile = end_dots(tile, dots, x, a.stride, load(scales, tile[0]))
            x, weights = at(x, BLOCK_WORDS), at(weights, BLOCK_BYTES)
        return tile

    return of_integers if dtype == types.int8 else of_floats


@inline
def _sum_tile(zeros: Any, a: Product, part: Slice, row: int, later: Later, sums: Floats) -> None:
    """Into the rows of `sums`, which hold what the earlier slices gave."""
    for lane in range(0, WIDTH, lanes_of(zeros[0])):
        tile = load_tile(at(sums, lane), WIDTH, zeros) if part.start > 0 else zeros
        store_tile(at(sums, lane), WIDTH, _sums(tile, a, row, part, lane, later))


@inline
def _write(a: Product, sums: Floats, offset: int, count: int) -> None:
    if count >= WIDTH:
        values = load(sums, splat(0, WIDTH))
        if not is_null(a.residual):
            values = add(values, load(at(a.residual, offset), values))
        store(at(a.out, offset), values)
    else:
        for i in range(count):
            a.out[offset + i] = sums[i] if is_null(a.residual) else sums[i] + a.residual[offset + i]


@inline
def _multiply_slice(
    a: Product, part: Slice, first_output: int, start: int, stop: int, cell_sums: Floats
) -> None:
    w, z, end = splat(0, WIDTH), splat(0, TALL_WIDTH), part.start + part.size
    row, tiles = start, (stop - start + TILE_ROWS - 1) // TILE_ROWS
    for index in range(tiles):
        # Of near-equal height: a short last one would be bound by loads.
        height = (stop - row) // (tiles - index)
        # Each tile fetches a part of the next slice, or panel.
        later = Later(at(part.panel, end + part.size * index // tiles), WIDTH // tiles)
        sums = at(cell_sums, (row - start) * WIDTH) if part.size < a.panel_size else cell_sums
        if height == 1:
            _sum_tile((w,), a, part, row, later, sums)
        elif height == 2:
            _sum_tile((w, w), a, part, row, later, sums)
        elif height == 3:
            _sum_tile((z, z, z), a, part, row, later, sums)
        elif height == 4:
            _sum_tile((z, z, z, z), a, part, row, later, sums)
        elif height == 5:
            _sum_tile((z, z, z, z, z), a, part, row, later, sums)
        else:
            _sum_tile((z, z, z, z, z, z), a, part, row, later, sums)
        if end == a.panel_size:
            for i in range(height):
                offset, count = (row + i) * a.outputs + first_output, a.outputs - first_output
                _write(a, at(sums, i * WIDTH), offset, count)
        row += height


@Kernel
def linear(arguments: Any, start: int, stop: int, column: int) -> None:
    """A column is a panel. Of a stack, it is one of the n-th matrix that has any rows."""
    a = arguments[0]
    panels = (a.outputs + WIDTH - 1) // WIDTH
    to_skip, panel = divmod(column, panels)
    matrix = 0
    if not is_null(a.bounds):
        for matrix in range(a.matrices):
            start, stop = a.bounds[matrix], a.bounds[matrix + 1]
            if stop > start:
                to_skip -= 1
            if to_skip < 0:
                break
        else:
            return
    weights = at(a.weight, (matrix * panels + panel) * a.panel_size)
    sums, first = stack_floats(_CELL_FLOATS), 0
    while first < a.panel_size:
        part = Slice(weights, first, min(a.slice_size, a.panel_size - first))
        _multiply_slice(a, part, panel * WIDTH, start, stop, sums)
        first += a.slice_size


class RoundRows(NamedTuple):
    x: Floats
    stride: int
    gain: Floats
    """Of an RMSNorm on the way, or null."""
    eps: float
    size: int
    rows_per_token: int
    out: Counts


@Kernel
def round_rows(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    blocks, like, padded = (a.size + BLOCK - 1) // BLOCK, splat(0, BLOCK), stack_floats(BLOCK)
    for row in range(start * a.rows_per_token, stop * a.rows_per_token):
        x, out = at(a.x, row * a.stride), at(a.out, row * blocks * BLOCK_WORDS)
        scale = float32(1) if is_null(a.gain) else inverse_rms(x, a.size, a.eps)
        for first in range(0, a.size, BLOCK):
            if first + BLOCK <= a.size:
                values = load(at(x, first), like)
                if not is_null(a.gain):
                    values = multiply(values, load(at(a.gain, first), like))
            else:
                store(padded, like)
                for i in range(first, a.size):
                    padded[i - first] = x[i] if is_null(a.gain) else x[i] * a.gain[i]
                values = load(padded, like)
            store_block(at(out, first // BLOCK * BLOCK_WORDS), values, scale)
