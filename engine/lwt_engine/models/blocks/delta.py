"""Gated DeltaNet, as Qwen3.5 has it."""

import math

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
from lwt_engine.ops.interface import Batch, Matrix, Norm, Ops, TimeSteps
from lwt_engine.shared.configs.blocks import DeltaSpec
from lwt_engine.shared.configs.decoder import DecoderConfig

_MIN_SQUARED_LENGTH = 1e-6


class Delta(Block[DeltaSpec, Matrix]):
    @staticmethod
    def tensor_shapes(spec: DeltaSpec, dim: int) -> Shapes:
        heads = spec.value_heads
        return (
            linear_shapes("in_proj_qkv", spec.conv_dim, dim)
            | linear_shapes("in_proj_z", spec.inner_dim, dim)
            | linear_shapes("in_proj_b", heads, dim)
            | linear_shapes("in_proj_a", heads, dim)
            | convolution_shapes("conv1d", spec.conv_dim, spec.conv_width)
            | {"dt_bias": (heads,), "A_log": (heads,), "norm.weight": (spec.value_dim,)}
            | linear_shapes("out_proj", dim, spec.inner_dim)
        )

    def _load(self, config: DecoderConfig, load: Loader[Matrix]) -> None:
        spec = self.spec
        self.in_proj = load_linear(load, "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        self.convolution = load_convolution(load, "conv1d")
        self.steps = TimeSteps(load.floats("dt_bias"), load.floats("A_log").exp(), 0.0, math.inf)
        self.to_unit_length = load.unit_length(
            spec.key_dim, 2 * spec.key_heads, _MIN_SQUARED_LENGTH
        )
        self.head_norm = Norm(load.floats("norm.weight").repeat(spec.value_heads), config.norm_eps)
        self.out = load_linear(load, "out_proj")

    def forward(self, ops: Ops[Matrix], x: Tensor, batch: Batch, cache: BlockCache) -> Tensor:
        spec, (recurrent, recent) = self.spec, cache.states
        sizes = [spec.conv_dim, spec.inner_dim, spec.value_heads, spec.value_heads]
        mixed, z, beta, step = self.in_proj(ops, x, self.norm).split_with_sizes(sizes, dim=1)
        mixed = ops.convolve(mixed, *self.convolution, recent, batch, "silu")
        q_k, v = mixed.tensor_split([-spec.inner_dim], dim=1)
        q_k = ops.normalize(q_k, self.to_unit_length, spec.key_dim)
        q, k = (part.view(-1, spec.key_heads, 1, spec.key_dim) for part in q_k.chunk(2, dim=1))
        log_gate, beta = ops.discretize(None, step, self.steps), ops.activate(beta, "sigmoid")
        grid = len(x), *recurrent.shape[1:3], -1
        v, log_gate, beta = (part.view(grid) for part in (v, log_gate, beta))
        y = ops.recurrence(q, k, v, log_gate, spec.key_dim**-0.5, recurrent, batch, beta)
        y = ops.normalize(y.flatten(1), self.head_norm, spec.value_dim)
        return self.out(ops, ops.multiply(y, z, "silu"), residual=x)
