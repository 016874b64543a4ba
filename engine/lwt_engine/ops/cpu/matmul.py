"""Rows times a panel of weights, with the sums in registers.

Every output is summed in the same order whatever the tile, so a row's result does not depend
on the rows beside it.
"""

from typing import Annotated, Any, NamedTuple

import torch
from numba import types
from numba.extending import overload
from numpy import float32

from lwt_engine.ops.cpu.integers import (
    BLOCK,
    BLOCK_WORDS,
    DOTS,
    GROUP,
    add_dots,
    begin_dots,
    end_dots,
    store_block,
)
from lwt_engine.ops.cpu.intrinsics import at, is_null, prefetch, prefetch_for_later, stack_floats
from lwt_engine.ops.cpu.jit import Counts, Floats, Kernel, Weights, inline
from lwt_engine.ops.cpu.scalar import inverse_rms
from lwt_engine.ops.cpu.target import CACHE_LINE, TALL_WIDTH, WIDTH
from lwt_engine.ops.cpu.vectors import add, add_outer, lanes_of, load, multiply, splat, store

_TILE_ROWS = 6
_PREFETCH_BYTES = 4096


class Product(NamedTuple):
    x: Annotated[Any, torch.float32, torch.int32]
    """Floats, or for int8 weights the blocks that `round_rows` makes."""
    stride: int
    weight: Weights
    scales: Floats
    """Or null."""
    depth: int
    outputs: int
    residual: Floats
    """Null, or dense like `out`."""
    out: Floats


def _sums(tile: Any, x: Any, stride: int, weights: Any, depth: int, later: Any, pace: int) -> Any:
    """Replaced in kernels by the one for the weights' type.

    On the way, it fetches `pace` weights from `later` on for each input.
    """


@overload(_sums, jit_options={"forceinline": True, "fastmath": True})  # type: ignore[untyped-decorator]
def _sums_by_type(
    tile: Any, x: Any, stride: Any, weights: Any, depth: Any, later: Any, pace: Any
) -> Any:
    line, ahead = (8 * size // weights.dtype.bitwidth for size in (CACHE_LINE, _PREFETCH_BYTES))
    lanes, is_streaming = tile.dtype.lanes, tile.count <= 3

    def of_floats(
        tile: Any, x: Any, stride: Any, weights: Any, depth: Any, later: Any, pace: Any
    ) -> Any:
        for i in range(depth):
            for offset in range(0, lanes, line):
                prefetch(at(weights, i * WIDTH + ahead + offset))
            if not is_streaming:
                prefetch_for_later(at(later, i * pace))
            tile = add_outer(tile, at(x, i), stride, load(at(weights, i * WIDTH), tile[0]))
        return tile

    def of_integers(
        tile: Any, x: Any, stride: Any, weights: Any, depth: Any, later: Any, pace: Any
    ) -> Any:
        for _ in range(depth // BLOCK):
            dots = begin_dots(tile, x, stride)
            for i in range(DOTS):
                for offset in range(0, lanes * GROUP, line):
                    prefetch(at(weights, ahead + offset))
                if not is_streaming:
                    prefetch_for_later(later)
                dots = add_dots(dots, at(x, i), stride, weights)
                weights, later = at(weights, GROUP * WIDTH), at(later, GROUP * pace)
            tile = end_dots(tile, dots, x, stride)
            x = at(x, BLOCK_WORDS)
        return tile

    return of_integers if weights.dtype == types.int8 else of_floats


@inline
def _multiply_tile(zeros: Any, a: Product, panel: int, first: int, row: int, turn: Any) -> None:
    """`panel` counts through the whole stack, and holds the outputs from `first` on."""
    lanes, size = lanes_of(zeros[0]), a.depth * WIDTH
    group = 1 if is_null(a.scales) else GROUP
    # Each of a panel's tiles fetches a part of the next, which then need not wait for memory.
    index, tiles = turn
    later, pace = at(a.weight, (panel + 1) * size + size * index // tiles), WIDTH // tiles
    for lane in range(0, min(WIDTH, a.outputs - first), lanes):
        weights = at(a.weight, panel * size + lane * group)
        offset = row * a.outputs + first + lane
        for sums in _sums(zeros, at(a.x, row * a.stride), a.stride, weights, a.depth, later, pace):
            if not is_null(a.scales):
                sums = multiply(sums, load(at(a.scales, panel * WIDTH + lane), sums))
            _write(a, offset, sums, a.outputs - first - lane)
            offset += a.outputs


@inline
def _write(a: Product, offset: int, sums: Any, count: int) -> None:
    if count >= lanes_of(sums):
        if not is_null(a.residual):
            sums = add(sums, load(at(a.residual, offset), sums))
        store(at(a.out, offset), sums)
    else:
        floats = stack_floats(WIDTH)
        store(floats, sums)
        _write_some(a, offset, floats, count)


@inline
def _write_some(a: Product, offset: int, sums: Floats, count: int) -> None:
    for i in range(count):
        a.out[offset + i] = sums[i] if is_null(a.residual) else sums[i] + a.residual[offset + i]


@inline
def multiply_panel(a: Product, matrix: int, panel: int, start: int, stop: int) -> None:
    """Rows `start:stop` times one panel of one matrix of the stack."""
    place = matrix * ((a.outputs + WIDTH - 1) // WIDTH) + panel
    first, w, z = panel * WIDTH, splat(0, WIDTH), splat(0, TALL_WIDTH)
    row, tiles = start, (stop - start + _TILE_ROWS - 1) // _TILE_ROWS
    for index in range(tiles):
        # Of near-equal height: a short last one would be bound by loads.
        height, turn = (stop - row) // (tiles - index), (index, tiles)
        if height == 1:
            _multiply_tile((w,), a, place, first, row, turn)
        elif height == 2:
            _multiply_tile((w, w), a, place, first, row, turn)
        elif height == 3:
            _multiply_tile((z, z, z), a, place, first, row, turn)
        elif height == 4:
            _multiply_tile((z, z, z, z), a, place, first, row, turn)
        elif height == 5:
            _multiply_tile((z, z, z, z, z), a, place, first, row, turn)
        else:
            _multiply_tile((z, z, z, z, z, z), a, place, first, row, turn)
        row += height


@Kernel
def linear(arguments: Any, start: int, stop: int, panel: int) -> None:
    multiply_panel(arguments[0], 0, panel, start, stop)


class RoundRows(NamedTuple):
    x: Floats
    stride: int
    gain: Floats
    """Of an RMSNorm on the way, or null."""
    eps: float
    size: int
    rows_a_token: int
    out: Counts


@Kernel
def round_rows(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    blocks, like, padded = (a.size + BLOCK - 1) // BLOCK, splat(0, BLOCK), stack_floats(BLOCK)
    for row in range(start * a.rows_a_token, stop * a.rows_a_token):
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
