"""Mamba-2's mixer. Its scan is LWT's recurrence."""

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
from lwt_engine.ops.interface import Batch, Matrix, Ops, TimeSteps
from lwt_engine.shared.configs.blocks import Mamba2Spec
from lwt_engine.shared.configs.decoder import DecoderConfig


class Mamba2(Block[Mamba2Spec, Matrix]):
    @staticmethod
    def tensor_shapes(spec: Mamba2Spec, dim: int) -> Shapes:
        inner, heads = spec.inner_dim, spec.heads
        return (
            linear_shapes("in_proj", inner + spec.conv_dim + heads, dim, spec.bias)
            | convolution_shapes("conv1d", spec.conv_dim, spec.conv_width, spec.conv_bias)
            | {"dt_bias": (heads,), "A_log": (heads,), "D": (heads,), "norm.weight": (inner,)}
            | linear_shapes("out_proj", dim, inner, spec.bias)
        )

    def _load(self, config: DecoderConfig, load: Loader[Matrix]) -> None:
        min_step, max_step = self.spec.step_limit
        self.in_proj = load_linear(load, "in_proj", bias=self.spec.bias)
        self.convolution = load_convolution(load, "conv1d", self.spec.conv_bias)
        self.steps = TimeSteps(
            bias=load.floats("dt_bias"),
            rate=load.floats("A_log").exp(),
            min_step=max(0.0, min_step),
            max_step=math.inf if max_step is None else max_step,
        )
        self.skip = load.floats("D")
        self.gated_norm = load.norm("norm.weight", config.norm_eps)
        self.out = load_linear(load, "out_proj", bias=self.spec.bias)

    def forward(self, ops: Ops[Matrix], x: Tensor, batch: Batch, cache: BlockCache) -> Tensor:
        spec, (recurrent, recent) = self.spec, cache.states
        inner, groups, key_size = spec.inner_dim, spec.groups, spec.state_size
        projected = self.in_proj(ops, x, self.norm)
        z, mixed, step = projected.tensor_split([inner, inner + spec.conv_dim], dim=1)
        mixed = ops.convolve(mixed, *self.convolution, recent, batch, "silu")
        u, k, q = mixed.tensor_split([inner, inner + groups * key_size], dim=1)
        v, log_gate = ops.discretize(u, step, self.steps).tensor_split([inner], dim=1)
        q, k = (part.view(-1, groups, 1, key_size) for part in (q, k))
        v, log_gate = (part.view(len(x), *recurrent.shape[1:3], -1) for part in (v, log_gate))
        y = ops.recurrence(q, k, v, log_gate, 1.0, recurrent, batch)
        y = ops.gate(y.flatten(1), u, self.skip, z)
        if groups == 1:
            return self.out(ops, y, self.gated_norm, residual=x)
        return self.out(ops, ops.normalize(y, self.gated_norm, inner // groups), residual=x)
