"""How the CPU holds a matrix, and reads a row of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numba import types
from numba.extending import overload
from numpy import float32, int8
from torch import Tensor
from torch.nn import functional

from lwt_engine.ops.cpu.integers import BLOCK, GROUP, OFFSET
from lwt_engine.ops.cpu.intrinsics import at
from lwt_engine.ops.cpu.jit import Floats, Indices, Kernel, Weights
from lwt_engine.ops.cpu.target import WIDTH
from lwt_engine.ops.cpu.vectors import load_one
from lwt_engine.ops.int8 import quantize

_SLAB_BYTES = 64 << 20


class Slabs:
    """Lays matrices end to end, since on its own a small one would get no huge pages."""

    def __init__(self) -> None:
        self._room = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes > len(self._room):
            self._room = torch.empty(max(tensor.nbytes, _SLAB_BYTES), dtype=torch.uint8)
        place, self._room = self._room.tensor_split([tensor.nbytes])
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@dataclass(frozen=True)
class Panels:
    data: Tensor
    """[..., panels, depth / group, WIDTH, group], padded with zeros. Floats have groups of 1."""
    scales: Tensor | None
    """Of int8, one for each output and its padding."""
    inputs: int
    outputs: int

    @classmethod
    def pack(cls, weight: Tensor, dtype: torch.dtype, slabs: Slabs) -> "Panels":
        *stack, outputs, inputs = weight.shape
        scales, group = None, 1
        if dtype == torch.int8:
            padded = functional.pad(weight, (0, -inputs % BLOCK, 0, -outputs % WIDTH))
            (padded, scales), group = quantize(padded), GROUP
            padded.view(torch.uint8).bitwise_xor_(OFFSET)
        else:
            padded = functional.pad(weight.to(dtype), (0, 0, 0, -outputs % WIDTH))
        panels = padded.view(*stack, -1, WIDTH, padded.shape[-1] // group, group)
        return cls(slabs.copy(panels.transpose(-2, -3)), scales, inputs, outputs)

    @property
    def count(self) -> int:
        return self.data.shape[-4]

    @property
    def depth(self) -> int:
        """The inputs and their padding."""
        return self.data.shape[-3] * self.data.shape[-1]


class Embed(NamedTuple):
    tokens: Indices
    table: Weights
    scales: Floats
    depth: int
    size: int
    out: Floats


def _element(a: Embed, token: int, i: int) -> Any:
    """Replaced in kernels by the one for the table's type."""


@overload(_element)  # type: ignore[untyped-decorator]
def _element_by_type(a: Any, token: Any, i: Any) -> Any:
    def of_floats(a: Any, token: Any, i: Any) -> Any:
        return load_one(at(a.table, (token // WIDTH * a.depth + i) * WIDTH + token % WIDTH))

    def of_integers(a: Any, token: Any, i: Any) -> Any:
        first = (token // WIDTH * a.depth + i - i % GROUP) * WIDTH + token % WIDTH * GROUP
        return float32(int8(a.table[first + i % GROUP] ^ OFFSET)) * a.scales[token]

    return of_integers if a[1].dtype == types.int8 else of_floats


@Kernel
def embed(arguments: Any, start: int, stop: int, _: int) -> None:
    """Reads the output head's panels, so tied embeddings are held once."""
    a = arguments[0]
    for row in range(start, stop):
        for i in range(a.size):
            a.out[row * a.size + i] = _element(a, a.tokens[row], i)
