"""What every block provides, and the parts that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from lwt_engine.models.base import Loader, Shapes
from lwt_engine.ops.interface import Batch, KVPages, Matrix, Norm, Ops
from lwt_engine.shared.configs.blocks import BlockSpec
from lwt_engine.shared.configs.decoder import DecoderConfig

Spec = TypeVar("Spec", bound=BlockSpec)


class BlockCache(NamedTuple):
    """One block's views of the cache."""

    states: list[Tensor]
    """[slots, *shape] for each of its spec's `state_shapes`."""
    pages: KVPages | None


class Block(ABC, Generic[Spec, Matrix]):
    def __init__(self, spec: Spec, norm: Norm, config: DecoderConfig, load: Loader[Matrix]) -> None:
        self.spec, self.norm = spec, norm
        self._load(config, load.under(spec.prefix))

    @staticmethod
    @abstractmethod
    def tensor_shapes(spec: Spec, dim: int) -> Shapes:
        """Of the tensors under the spec's prefix."""

    @abstractmethod
    def _load(self, config: DecoderConfig, load: Loader[Matrix]) -> None: ...

    @abstractmethod
    def forward(self, ops: Ops[Matrix], x: Tensor, batch: Batch, cache: BlockCache) -> Tensor:
        """`x` plus what the block makes of `norm(x)`."""


@dataclass(frozen=True)
class Linear(Generic[Matrix]):
    weight: Matrix
    bias: Tensor | None = None

    def __call__(
        self, ops: Ops[Matrix], x: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = ops.linear(x, self.weight, norm, residual)
        return y if self.bias is None else ops.add_up(self.bias.expand_as(y), 1, residual=y)


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    return shapes | {f"{name}.bias": (outputs,)} if bias else shapes


def load_linear(
    load: Loader[Matrix], *names: str, bias: bool = False, order: Tensor | None = None
) -> Linear[Matrix]:
    """Several are joined along their outputs, which `order` then rearranges."""
    weight = load.matrix_in_order([f"{name}.weight" for name in names], order)
    if not bias:
        return Linear(weight)
    biases = load.floats(*(f"{name}.bias" for name in names))
    return Linear(weight, biases if order is None else biases[order])


class Convolution(NamedTuple):
    taps: Tensor
    bias: Tensor


def convolution_shapes(name: str, channels: int, width: int, bias: bool = False) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (channels, 1, width)}
    return shapes | {f"{name}.bias": (channels,)} if bias else shapes


def load_convolution(load: Loader[Matrix], name: str, bias: bool = False) -> Convolution:
    taps = load.floats(f"{name}.weight").squeeze(1).T.contiguous()
    return Convolution(
        taps, load.floats(f"{name}.bias") if bias else load.constant(0, taps.shape[1])
    )
