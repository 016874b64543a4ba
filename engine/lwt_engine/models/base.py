"""What every family provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from lwt_engine.models.cache import Cache
from lwt_engine.ops.interface import Batch, Matrix, Norm, Ops
from lwt_engine.shared.configs.base import ModelConfig

Config = TypeVar("Config", bound=ModelConfig)
Shapes = dict[str, tuple[int, ...]]
ReadTensor = Callable[[str], Tensor]


class Model(ABC, Generic[Config, Matrix]):
    matrix_type: torch.dtype | None = None
    """Of a family that does not leave it to the back end."""
    head: Matrix
    final_norm: Norm | None

    def __init__(
        self,
        config: Config,
        read_tensor: ReadTensor,
        ops: Ops[Matrix],
        loader: "type[Loader[Matrix]] | None" = None,
    ) -> None:
        self.config, self.ops = config, ops
        self._load((loader or Loader)(read_tensor, ops, self.matrix_type))

    @staticmethod
    @abstractmethod
    def tensor_shapes(config: Config) -> Shapes:
        """Every tensor of a checkpoint. Matrices are [outputs, inputs]."""

    @staticmethod
    def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
        """Or else the tensor stays in float32."""
        return len(shape) == 2

    @staticmethod
    def stored_names(config: Config, names: Collection[str]) -> tuple[Config, dict[str, str]]:
        """The config as a checkpoint's tensor names settle it, and what each is called there."""
        return config, {name: name for name in names}

    @abstractmethod
    def _load(self, load: "Loader[Matrix]") -> None: ...

    @abstractmethod
    def forward(self, tokens: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Read the batch's tokens into the cache; return the hidden rows."""

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head, self.final_norm)


AnyModel = Model[Any, Any]


class Loader(Generic[Matrix]):
    """Hands copies of a checkpoint's tensors to a back end, so that no file stays mapped."""

    def __init__(self, read: ReadTensor, ops: Ops[Matrix], dtype: torch.dtype | None) -> None:
        self._read, self._ops, self._dtype = read, ops, dtype
        self.device = ops.device

    def under(self, prefix: str) -> Self:
        """A loader that puts this before every name."""
        return type(self)(lambda name: self._read(prefix + name), self._ops, self._dtype)

    def matrix(self, *names: str, dtype: torch.dtype | None = None) -> Matrix:
        """Several are joined along their outputs."""
        return self.matrix_in_order(names, None, dtype)

    def matrix_in_order(
        self, names: Sequence[str], order: Tensor | None, dtype: torch.dtype | None = None
    ) -> Matrix:
        return self._ops.pack(self._joined(names, order), dtype or self._dtype)

    def floats(self, *names: str) -> Tensor:
        return self._joined(names).to(self.device, torch.float32)

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.floats(name), eps)

    def constant(self, value: float, size: int) -> Tensor:
        return torch.full((size,), float(value), device=self.device)

    def unit_length(self, size: int, heads: int, min_squared_length: float) -> Norm:
        """The norm that gives each of a row's heads a length of 1."""
        return Norm(self.constant(size**-0.5, heads * size), min_squared_length / size)

    def _joined(self, names: Sequence[str], order: Tensor | None = None) -> Tensor:
        joined = torch.cat([self._read(name) for name in names])
        return joined if order is None else joined[order]


def in_each_layer(prefix: str, layers: int, shapes: Shapes) -> Shapes:
    """`prefix` has a place for the layer's index."""
    return {
        prefix.format(index) + name: shape
        for index in range(layers)
        for name, shape in shapes.items()
    }
