"""Mamba-2, under the tensor names of `transformers`. Its scan is LWT's recurrence."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Generic

from msgspec.structs import replace
from torch import Tensor

from lwt_engine.models.base import Loader, Model, Shapes, in_each_layer
from lwt_engine.models.cache import Cache
from lwt_engine.ops.interface import Batch, Matrix, Norm, TimeSteps
from lwt_engine.shared.configs.mamba2 import Mamba2Config

_EMBEDDING, _HEAD = "backbone.embeddings.weight", "lm_head.weight"
_FINAL_NORM = "backbone.norm_f.weight"
_LAYER = "backbone.layers.{}."


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    norm: Norm
    in_proj: Matrix
    in_bias: Tensor | None
    taps: Tensor
    conv_bias: Tensor
    steps: TimeSteps
    skip: Tensor
    gated_norm: Norm
    out_proj: Matrix
    out_bias: Tensor | None


class Mamba2(Model[Mamba2Config, Matrix]):
    @staticmethod
    def tensor_shapes(config: Mamba2Config) -> Shapes:
        dim, inner, heads = config.dim, config.inner_dim, config.heads
        projected = inner + config.conv_dim + heads
        layer: Shapes = {
            "norm.weight": (dim,),
            "mixer.in_proj.weight": (projected, dim),
            "mixer.conv1d.weight": (config.conv_dim, 1, config.conv_kernel),
            "mixer.dt_bias": (heads,),
            "mixer.A_log": (heads,),
            "mixer.D": (heads,),
            "mixer.norm.weight": (inner,),
            "mixer.out_proj.weight": (dim, inner),
        }
        if config.use_conv_bias:
            layer["mixer.conv1d.bias"] = (config.conv_dim,)
        if config.use_bias:
            layer |= {"mixer.in_proj.bias": (projected,), "mixer.out_proj.bias": (dim,)}
        outer: Shapes = {_EMBEDDING: (config.vocab_size, dim), _FINAL_NORM: (dim,)}
        if not config.tie_word_embeddings:
            outer[_HEAD] = (config.vocab_size, dim)
        return outer | in_each_layer(_LAYER, config.layers, layer)

    @staticmethod
    def stored_names(
        config: Mamba2Config, names: Collection[str]
    ) -> tuple[Mamba2Config, dict[str, str]]:
        """A tied matrix may be stored under either name, or both. Older files say `embedding`."""
        stored = {name.replace(".embedding.", ".embeddings."): name for name in names}
        if config.tie_word_embeddings and _HEAD in stored and _EMBEDDING not in stored:
            stored[_EMBEDDING] = stored.pop(_HEAD)
        if _HEAD in stored:
            config = replace(config, tie_word_embeddings=False)
        return config, stored

    def _load(self, load: Loader[Matrix]) -> None:
        config, eps = self.config, self.config.norm_eps
        min_step, max_step = config.time_step_limit

        def layer(prefix: str) -> Layer[Matrix]:
            at = prefix + "mixer."
            return Layer(
                norm=load.norm(prefix + "norm.weight", eps),
                in_proj=load.matrix(at + "in_proj.weight"),
                in_bias=load.floats(at + "in_proj.bias") if config.use_bias else None,
                taps=load.floats(at + "conv1d.weight").squeeze(1).T.contiguous(),
                conv_bias=load.floats(at + "conv1d.bias")
                if config.use_conv_bias
                else load.constant(0, config.conv_dim),
                steps=TimeSteps(
                    bias=load.floats(at + "dt_bias"),
                    rate=load.floats(at + "A_log").exp(),
                    min_step=min_step,
                    max_step=math.inf if max_step is None else max_step,
                ),
                skip=load.floats(at + "D"),
                gated_norm=load.norm(at + "norm.weight", eps),
                out_proj=load.matrix(at + "out_proj.weight"),
                out_bias=load.floats(at + "out_proj.bias") if config.use_bias else None,
            )

        self.embedding = load.matrix(_EMBEDDING)
        self.head = self.embedding if config.tie_word_embeddings else load.matrix(_HEAD)
        self.layers = [layer(_LAYER.format(index)) for index in range(config.layers)]
        self.final_norm = load.norm(_FINAL_NORM, eps)

    def forward(self, tokens: Tensor, batch: Batch, cache: Cache) -> Tensor:
        ops, config = self.ops, self.config
        inner, groups, key_size = config.inner_dim, config.groups, config.state_size
        grid = groups, config.heads // groups
        x = ops.embed(tokens, self.embedding)
        for layer, state in zip(self.layers, cache.states.unbind(1), strict=True):
            recurrent, recent = state.tensor_split([inner * key_size], dim=1)
            recurrent = recurrent.view(-1, *grid, key_size, config.head_dim)
            recent = recent.view(-1, config.conv_kernel - 1, config.conv_dim)

            projected = self._biased(ops.linear(x, layer.in_proj, layer.norm), layer.in_bias)
            z, mixed, step = projected.tensor_split([inner, inner + config.conv_dim], dim=1)
            mixed = ops.convolve(mixed, layer.taps, layer.conv_bias, recent, batch, "silu")
            u, k, q = mixed.tensor_split([inner, inner + groups * key_size], dim=1)
            v, log_gate = ops.discretize(u, step, layer.steps).tensor_split([inner], dim=1)
            q, k = (part.view(-1, groups, 1, key_size) for part in (q, k))
            v, log_gate = (part.view(len(x), *grid, -1) for part in (v, log_gate))
            y = ops.recurrence(q, k, v, log_gate, 1.0, recurrent, batch)
            y = ops.gate(y.flatten(1), u, layer.skip, z)
            if groups == 1:
                x = ops.linear(y, layer.out_proj, layer.gated_norm, residual=x)
            else:
                y = ops.normalize(y, layer.gated_norm, inner // groups)
                x = ops.linear(y, layer.out_proj, residual=x)
            x = self._biased(x, layer.out_bias)
        return x

    def _biased(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return x if bias is None else self.ops.add_up(bias.expand_as(x), 1, residual=x)
