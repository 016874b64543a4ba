"""How the CPU holds a matrix, and reads a row of it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numba import types
from numba.extending import overload
from numpy import float32, int8
from torch import Tensor
from torch.nn import functional

from lwt_engine.ops.cpu.integers import BLOCK_BYTES, DOTS, GROUP, OFFSET
from lwt_engine.ops.cpu.intrinsics import at
from lwt_engine.ops.cpu.jit import Floats, Indices, Kernel, Weights
from lwt_engine.ops.cpu.target import WIDTH
from lwt_engine.ops.cpu.vectors import load_one
from lwt_engine.ops.quantization import BLOCK, ELEMENTS_AT_ONCE, quantize

_SLAB_BYTES = 64 << 20


class Slabs:
    """Lays matrices end to end, since on its own a small one would get no huge pages."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._room):
            self._room = torch.empty(max(size, _SLAB_BYTES), dtype=torch.uint8)
        place, self._room = self._room.tensor_split([size])
        return place.view(dtype).view(shape)


@dataclass(frozen=True)
class Panels:
    data: Tensor
    """[..., panels, size]. A panel is [inputs, WIDTH] floats, or the blocks of `integers.py`."""
    inputs: int
    outputs: int

    @classmethod
    def pack(cls, weight: Tensor, dtype: torch.dtype, slabs: Slabs) -> "Panels":
        *stack, outputs, inputs = weight.shape
        size = math.ceil(inputs / BLOCK) * BLOCK_BYTES if dtype == torch.int8 else inputs * WIDTH
        data = slabs.empty(*stack, math.ceil(outputs / WIDTH), size, dtype=dtype)
        # A few panels at a time, since the steps on the way make copies in float32.
        count = math.ceil(ELEMENTS_AT_ONCE / (math.prod(stack) * WIDTH * inputs))
        for first in range(0, data.shape[-2], count):
            packed = data[..., first : first + count, :]
            rows = weight[..., first * WIDTH : (first + count) * WIDTH, :]
            padded = functional.pad(rows, (0, 0, 0, -rows.shape[-2] % WIDTH))
            panels = padded.reshape(*stack, -1, WIDTH, inputs)
            laid_out = _blocks(panels) if dtype == torch.int8 else panels.mT
            packed.view(laid_out.shape).copy_(laid_out)
        return cls(data, inputs, outputs)

    @property
    def count(self) -> int:
        return self.data.shape[-2]

    @property
    def size(self) -> int:
        return self.data.shape[-1]


def _blocks(panels: Tensor) -> Tensor:
    """[..., WIDTH, inputs] as [..., blocks, BLOCK_BYTES]."""
    integers, scales = quantize(functional.pad(panels, (0, -panels.shape[-1] % BLOCK)))
    integers.view(torch.uint8).bitwise_xor_(OFFSET)
    grouped = torch.unflatten(integers, -1, (-1, DOTS, GROUP)).movedim(-4, -2).flatten(-3)
    return torch.cat(
        [grouped, scales.mT.flatten(-2).view(torch.int8).view(*grouped.shape[:-1], -1)], -1
    )


class Embed(NamedTuple):
    tokens: Indices
    table: Weights
    panel_size: int
    size: int
    out: Floats


def _element(panel: Weights, lane: int, i: int) -> Any:
    """Replaced in kernels by the one for the panel's type."""


@overload(_element, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _element_by_type(panel: Any, lane: Any, i: Any) -> Any:
    def of_floats(panel: Any, lane: Any, i: Any) -> Any:
        return load_one(at(panel, i * WIDTH + lane))

    def of_integers(panel: Any, lane: Any, i: Any) -> Any:
        block = at(panel, i // BLOCK * BLOCK_BYTES)
        integer = block[(i % BLOCK // GROUP * WIDTH + lane) * GROUP + i % GROUP]
        return float32(int8(integer ^ OFFSET)) * load_one(at(block, BLOCK * WIDTH + 2 * lane))

    return of_integers if panel.dtype == types.int8 else of_floats


@Kernel
def embed(arguments: Any, start: int, stop: int, _: int) -> None:
    """Reads the output head's panels, so tied embeddings are held once."""
    a = arguments[0]
    for row in range(start, stop):
        panel, lane = divmod(a.tokens[row], WIDTH)
        for i in range(a.size):
            a.out[row * a.size + i] = _element(at(a.table, panel * a.panel_size), lane, i)
