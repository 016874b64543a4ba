"""An MLP, with or without a gate."""

from torch import Tensor

from lwt_engine.models.base import Loader, Shapes
from lwt_engine.models.blocks.base import Block, BlockCache, linear_shapes, load_linear
from lwt_engine.ops.interface import Batch, Matrix, Ops
from lwt_engine.shared.configs.blocks import MlpSpec
from lwt_engine.shared.configs.decoder import DecoderConfig


class Mlp(Block[MlpSpec, Matrix]):
    @staticmethod
    def tensor_shapes(spec: MlpSpec, dim: int) -> Shapes:
        rows = 2 * spec.width if spec.gated else spec.width
        shapes = linear_shapes(spec.out, dim, spec.width, spec.bias)
        for name in spec.inputs:
            shapes |= linear_shapes(name, rows // len(spec.inputs), dim, spec.bias)
        return shapes

    def _load(self, config: DecoderConfig, load: Loader[Matrix]) -> None:
        self.up = load_linear(load, *self.spec.inputs, bias=self.spec.bias)
        self.down = load_linear(load, self.spec.out, bias=self.spec.bias)

    def forward(self, ops: Ops[Matrix], x: Tensor, batch: Batch, cache: BlockCache) -> Tensor:
        y = self.up(ops, x, self.norm)
        if self.spec.gated:
            gate, up = y.chunk(2, dim=1)
            y = ops.multiply(up, gate, self.spec.activation)
        else:
            y = ops.activate(y, self.spec.activation)
        return self.down(ops, y, residual=x)
