"""LFM2's short convolution, with a gate on each side."""

from torch import Tensor

from lwt_engine.models.base import Loader, Shapes
from lwt_engine.models.blocks.base import (
    Block,
    BlockCache,
    convolution_shapes,
    linear_shapes,
    load_convolution,
    load_linear,
)
from lwt_engine.ops.interface import Batch, Matrix, Ops
from lwt_engine.shared.configs.blocks import ShortConvSpec
from lwt_engine.shared.configs.decoder import DecoderConfig


class ShortConv(Block[ShortConvSpec, Matrix]):
    @staticmethod
    def tensor_shapes(spec: ShortConvSpec, dim: int) -> Shapes:
        return (
            linear_shapes("in_proj", 3 * spec.channels, dim, spec.bias)
            | convolution_shapes("conv", spec.channels, spec.conv_width, spec.bias)
            | linear_shapes("out_proj", dim, spec.channels, spec.bias)
        )

    def _load(self, config: DecoderConfig, load: Loader[Matrix]) -> None:
        self.in_proj = load_linear(load, "in_proj", bias=self.spec.bias)
        self.convolution = load_convolution(load, "conv", self.spec.bias)
        self.out = load_linear(load, "out_proj", bias=self.spec.bias)

    def forward(self, ops: Ops[Matrix], x: Tensor, batch: Batch, cache: BlockCache) -> Tensor:
        (recent,) = cache.states
        in_gate, out_gate, u = self.in_proj(ops, x, self.norm).chunk(3, dim=1)
        y = ops.convolve(ops.multiply(u, in_gate), *self.convolution, recent, batch)
        return self.out(ops, ops.multiply(y, out_gate), residual=x)
