"""Weights in column panels, multiplied into float32 sums that stay in registers.

Every output is summed in the same order whatever the tile, so a row's result does not depend
on the rows beside it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lwt_engine.ops.cpu.intrinsics import (
    TILE_ROWS,
    WIDTH,
    add_outer,
    at,
    fma,
    is_null,
    lane,
    load,
    prefetch,
    splat,
    store,
)
from lwt_engine.ops.cpu.jit import Floats, Indices, Kernel, Weights, inline

_PREFETCH_AHEAD = 2048


@dataclass(frozen=True)
class Panels:
    data: Tensor
    """[..., panels, inputs, WIDTH]; the last panel is padded with zeros."""
    outputs: int

    @classmethod
    def pack(cls, weight: Tensor, dtype: torch.dtype) -> "Panels":
        outputs = weight.shape[-2]
        padded = functional.pad(weight.to(dtype), (0, 0, 0, -outputs % WIDTH))
        return cls(torch.unflatten(padded, -2, (-1, WIDTH)).mT.contiguous(), outputs)

    @property
    def count(self) -> int:
        return self.data.shape[-3]

    @property
    def inputs(self) -> int:
        return self.data.shape[-2]


class Product(NamedTuple):
    x: Floats
    stride: int
    weight: Weights
    inputs: int
    outputs: int
    residual: Floats
    """Null, or dense like `out`."""
    out: Floats


@inline
def _multiply_tile(tile: Any, a: Product, weights: Weights, row: int, first_output: int) -> None:
    x = at(a.x, row * a.stride)
    for i in range(a.inputs):
        prefetch(at(weights, i * WIDTH + _PREFETCH_AHEAD))
        tile = add_outer(tile, at(x, i), a.stride, load(at(weights, i * WIDTH)))
    offset = row * a.outputs + first_output
    for sums in tile:
        _write(a, offset, sums, a.outputs - first_output)
        offset += a.outputs


@inline
def _write(a: Product, offset: int, sums: Any, count: int) -> None:
    if count >= WIDTH:
        if not is_null(a.residual):
            sums = fma(splat(1), load(at(a.residual, offset)), sums)
        store(at(a.out, offset), sums)
    else:
        for i in range(count):
            a.out[offset + i] = lane(sums, i)
            if not is_null(a.residual):
                a.out[offset + i] += a.residual[offset + i]


@inline
def multiply_panel(a: Product, matrix: int, panel: int, start: int, stop: int) -> None:
    """Rows `start:stop` times one panel of one matrix of the stack."""
    panels = (a.outputs + WIDTH - 1) // WIDTH
    weights = at(a.weight, (matrix * panels + panel) * a.inputs * WIDTH)
    first, z = panel * WIDTH, splat(0)
    row = start
    # Tiles of near-equal height: a short last one would be bound by loads.
    for tiles_left in range((stop - start + TILE_ROWS - 1) // TILE_ROWS, 0, -1):
        height = (stop - row) // tiles_left
        if height == 1:
            _multiply_tile((z,), a, weights, row, first)
        elif height == 2:
            _multiply_tile((z, z), a, weights, row, first)
        elif height == 3:
            _multiply_tile((z, z, z), a, weights, row, first)
        elif height == 4:
            _multiply_tile((z, z, z, z), a, weights, row, first)
        elif height == 5:
            _multiply_tile((z, z, z, z, z), a, weights, row, first)
        else:
            _multiply_tile((z, z, z, z, z, z), a, weights, row, first)
        row += height


@Kernel
def linear(arguments: Any, start: int, stop: int, panel: int) -> None:
    multiply_panel(arguments[0], 0, panel, start, stop)


class Embed(NamedTuple):
    tokens: Indices
    table: Weights
    size: int
    out: Floats


@Kernel
def embed(arguments: Any, start: int, stop: int, _: int) -> None:
    """Reads the output head's panels, so tied embeddings are held once."""
    a = arguments[0]
    for row in range(start, stop):
        panel, position = divmod(a.tokens[row], WIDTH)
        for i in range(a.size):
            a.out[row * a.size + i] = lane(
                load(at(a.table, (panel * a.size + i) * WIDTH)), position
            )
