"""How a matrix product is cut into programs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from lwt_engine.ops.gpu.program import Bucket

# Smaller tiles are used until a product has this many programs to keep a GPU busy with.
_ENOUGH_PROGRAMS = 96
_WEIGHTS_PER_WARP = 2048
_LONGEST_GRID_AXIS = 65535


class Tile(NamedTuple):
    """Named as the kernels' arguments are."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    num_warps: int = 4

    def grid(self, rows: int, outputs: int) -> tuple[int, int]:
        """Rows vary fastest, so that programs which read the same weights run together."""
        return cdiv(rows, self.ROWS), cdiv(outputs, self.COLUMNS)


SMALL = Tile(16, 32, 64, num_warps=2)
# Deeper float32 products spill on RDNA.
_SHALLOW = SMALL._replace(DEPTH=16)
# Its columns share each piece of the row that they load.
_LONG_ROW = Tile(1, 4, 1024, num_warps=4)
_LARGER = Tile(64, 128, 32, num_warps=8), Tile(32, 64, 64)


def choose_tile(bucket: Bucket, weight: Tensor, active: int = 1) -> Tile:
    """For a matrix, or for a stack of experts of which each row takes `active`."""
    *stack, outputs, inputs = weight.shape
    if bucket.is_exact:
        depth = next_power_of_2(inputs)
        columns = min(cdiv(_WEIGHTS_PER_WARP, depth), next_power_of_2(outputs))
        columns = max(columns, next_power_of_2(cdiv(outputs, _LONGEST_GRID_AXIS)))
        if columns * depth > _WEIGHTS_PER_WARP and not stack:
            columns = max(columns, _LONG_ROW.COLUMNS)
            return _LONG_ROW._replace(COLUMNS=columns)
        # One warp sums with no barrier and no shared memory.
        return Tile(1, columns, depth, min(cdiv(depth, _WEIGHTS_PER_WARP), 8))
    if weight.dtype == torch.float32:
        return _SHALLOW
    groups = math.prod(stack)
    rows = bucket.rows * active // groups
    for tile in _LARGER:
        if rows > tile.ROWS and groups * math.prod(tile.grid(rows, outputs)) >= _ENOUGH_PROGRAMS:
            return tile
    return SMALL
