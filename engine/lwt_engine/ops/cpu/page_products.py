"""Attention's two products: queries times a page's keys, and weights times its values.

As in `matmul.py`, every output is summed in the same order whatever the tile.
"""

from typing import Any, NamedTuple

from lwt_engine.ops.cpu.intrinsics import at, prefetch_for_later
from lwt_engine.ops.cpu.jit import Floats, inline, subroutine
from lwt_engine.ops.cpu.pages import Stored
from lwt_engine.ops.cpu.target import CACHE_LINE, TALL_WIDTH, TILE_ROWS
from lwt_engine.ops.cpu.vectors import add_outer, load_some, load_tile, splat, store_tile

_HALVES_PER_LINE = CACHE_LINE // 2


class PageProduct(NamedTuple):
    x: Floats
    """[rows, depth]"""
    x_stride: int
    matrix: Stored
    """[depth, width]"""
    matrix_stride: int
    out: Floats
    """[rows, width], with room for whole vectors."""
    out_stride: int
    rows: int
    depth: int
    width: int
    accumulate: bool
    next_matrix: Stored
    """To prefetch on the way."""


@inline
def _sum_tile(zeros: Any, p: PageProduct, row: int, lane: int, fetched: Stored, pace: int) -> None:
    x, out = at(p.x, row * p.x_stride), at(p.out, row * p.out_stride + lane)
    tile = load_tile(out, p.out_stride, zeros) if p.accumulate else zeros
    for i in range(p.depth):
        for offset in range(0, TALL_WIDTH, _HALVES_PER_LINE):
            prefetch_for_later(at(fetched, i * pace + offset))
        stored = load_some(at(p.matrix, i * p.matrix_stride + lane), p.width - lane, zeros[0])
        tile = add_outer(tile, at(x, i), p.x_stride, stored)
    store_tile(out, p.out_stride, tile)


@subroutine
def multiply_page(p: PageProduct) -> None:
    z, row, tiles = splat(0, TALL_WIDTH), 0, (p.rows + TILE_ROWS - 1) // TILE_ROWS
    fetched, pace = p.next_matrix, (TALL_WIDTH + tiles - 1) // tiles
    for index in range(tiles):
        height = (p.rows - row) // (tiles - index)
        for lane in range(0, p.width, TALL_WIDTH):
            if height == 1:
                _sum_tile((z,), p, row, lane, fetched, pace)
            elif height == 2:
                _sum_tile((z, z), p, row, lane, fetched, pace)
            elif height == 3:
                _sum_tile((z, z, z), p, row, lane, fetched, pace)
            elif height == 4:
                _sum_tile((z, z, z, z), p, row, lane, fetched, pace)
            elif height == 5:
                _sum_tile((z, z, z, z, z), p, row, lane, fetched, pace)
            else:
                _sum_tile((z, z, z, z, z, z), p, row, lane, fetched, pace)
            fetched = at(fetched, p.depth * pace)
        row += height
