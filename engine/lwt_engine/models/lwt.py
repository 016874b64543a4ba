"""LWT: a gated linear recurrence with several decay banks, and Chebyshev experts."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from lwt_engine.models.base import Loader, Model, Shapes, in_each_layer
from lwt_engine.models.cache import Cache
from lwt_engine.ops.interface import Batch, Experts, Matrix, Norm
from lwt_engine.shared.configs.lwt import LWTConfig

_MIN_SQUARED_LENGTH = 1e-12


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    mix_norm: Norm
    q_k_v_gate: Matrix
    gate_bias: Tensor
    head_norm: Norm | None
    out: Matrix | None
    moe_norm: Norm
    experts: Experts[Matrix]


class LWT(Model[LWTConfig, Matrix]):
    @staticmethod
    def tensor_shapes(config: LWTConfig) -> Shapes:
        dim, experts, expert_dim = config.dim, config.experts, config.expert_dim
        banks, channels = config.banks, config.heads * config.head_dim
        gates = banks * (channels if config.gate == "channel" else config.heads)
        layer: Shapes = {
            "mix_norm": (dim,),
            "q": (channels, dim),
            "k": (channels, dim),
            "v": (channels, dim),
            "gate": (gates, dim),
            "gate_bias": (gates,),
            "head_norm": (channels if config.head_norm == "after_sum" else banks * channels,),
            "out": (dim, banks * channels if config.merge == "concat" else channels),
            "moe_norm": (dim,),
            "router": (experts, dim),
            "premix": (experts, expert_dim, dim),
            "premix_norm": (experts, expert_dim),
            "up": (experts, expert_dim, expert_dim),
            "down": (experts, dim, expert_dim),
        }
        if config.head_norm == "none":
            del layer["head_norm"]
        if config.merge == "bare_sum":
            del layer["out"]
        outer: Shapes = {"embed": (config.vocab_size, dim), "final_norm": (dim,)}
        return outer | in_each_layer("layers.{}.", config.layers, layer)

    @staticmethod
    def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
        return len(shape) > 1 and not name.endswith("premix_norm")

    def _load(self, load: Loader[Matrix]) -> None:
        config, eps = self.config, self.config.norm_eps

        def layer(at: str) -> Layer[Matrix]:
            return Layer(
                mix_norm=load.norm(at + "mix_norm", eps),
                q_k_v_gate=load.matrix(at + "q", at + "k", at + "v", at + "gate"),
                gate_bias=load.floats(at + "gate_bias"),
                head_norm=None if config.head_norm == "none" else load.norm(at + "head_norm", eps),
                out=None if config.merge == "bare_sum" else load.matrix(at + "out"),
                moe_norm=load.norm(at + "moe_norm", eps),
                experts=Experts(
                    # Never in fewer bits: it is tiny, and its rounding changes the choice.
                    router=load.matrix(at + "router", dtype=torch.float16),
                    premix=load.matrix(at + "premix"),
                    premix_norm=load.norm(at + "premix_norm", eps),
                    up=load.matrix(at + "up"),
                    down=load.matrix(at + "down"),
                    active=config.active_experts,
                    softmax_over_all=config.router_softmax == "all",
                ),
            )

        self.head = load.matrix("embed")
        self.layers = [layer(f"layers.{index}.") for index in range(config.layers)]
        self.final_norm = load.norm("final_norm", eps)
        heads = 2 * config.heads
        self._to_unit_length = load.unit_length(config.head_dim, heads, _MIN_SQUARED_LENGTH)

    def forward(self, tokens: Tensor, batch: Batch, cache: Cache) -> Tensor:
        ops = self.ops
        _, banks, heads, size, _ = self.config.state_shape
        x = ops.embed(tokens, self.head)
        for layer, layer_states in zip(self.layers, cache.states.unbind(1), strict=True):
            projected = ops.linear(x, layer.q_k_v_gate, layer.mix_norm, gate_bias=layer.gate_bias)
            q_k, v, log_gate = projected.tensor_split([2 * heads * size, 3 * heads * size], dim=1)
            q, k, v = (p.view(-1, 1, heads, size) for p in (*self._map(q_k).chunk(2, dim=1), v))
            log_gate = log_gate.view(len(x), banks, heads, -1)
            y = ops.recurrence(q, k, v, log_gate, size**-0.5, layer_states, batch)
            x = self._merge(y.flatten(1), layer, x)
            x = ops.experts(x, layer.experts, layer.moe_norm)
        return x

    def _map(self, q_k: Tensor) -> Tensor:
        if (function := self.config.qk_map) == "none":
            return q_k
        if function == "l2":
            return self.ops.normalize(q_k, self._to_unit_length, self.config.head_dim)
        return self.ops.activate(q_k, function)

    def _merge(self, y: Tensor, layer: Layer[Matrix], x: Tensor) -> Tensor:
        """`x` plus what the banks recall."""
        ops, config = self.ops, self.config
        if layer.head_norm and config.head_norm == "each_bank":
            y = ops.normalize(y, layer.head_norm, config.head_dim)
        parts = config.banks
        if layer.head_norm and config.head_norm == "after_sum":
            y, parts = ops.normalize(ops.add_up(y, parts), layer.head_norm, config.head_dim), 1
        elif config.merge == "sum":
            y = ops.add_up(y, parts)
        if layer.out is None:
            return ops.add_up(y, parts, residual=x)
        return ops.linear(y, layer.out, residual=x)
