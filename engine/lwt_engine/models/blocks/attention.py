"""Causal attention with grouped heads, over pages."""

import math

import torch
from torch import Tensor

from lwt_engine.models.base import Loader, Shapes
from lwt_engine.models.blocks.base import Block, BlockCache, linear_shapes, load_linear
from lwt_engine.ops.interface import Batch, Matrix, Norm, Ops
from lwt_engine.shared.configs.blocks import AttentionSpec
from lwt_engine.shared.configs.decoder import DecoderConfig
from lwt_engine.shared.configs.rope import Rope


class Attention(Block[AttentionSpec, Matrix]):
    """One product gives the queries, the keys, the values and the gate, in that order, so that
    one call norms the first two and one call turns them."""

    @staticmethod
    def tensor_shapes(spec: AttentionSpec, dim: int) -> Shapes:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        return (
            linear_shapes("q_proj", 2 * queries if spec.output_gate else queries, dim, spec.bias)
            | linear_shapes("k_proj", keys, dim, spec.bias)
            | linear_shapes("v_proj", keys, dim, spec.bias)
            | linear_shapes(spec.out, dim, queries, spec.bias)
            | {f"{name}.weight": (spec.head_dim,) for name in spec.qk_norms or ()}
        )

    def _load(self, config: DecoderConfig, load: Loader[Matrix]) -> None:
        spec = self.spec
        order = _gates_last(spec) if spec.output_gate else None
        self.q_k_v = load_linear(load, "q_proj", "k_proj", "v_proj", bias=spec.bias, order=order)
        self.out = load_linear(load, spec.out, bias=spec.bias)
        self.qk_norm = self.frequencies = None
        if spec.qk_norms:
            q_gain, k_gain = (load.floats(f"{name}.weight") for name in spec.qk_norms)
            gains = torch.cat([q_gain.repeat(spec.heads), k_gain.repeat(spec.kv_heads)])
            self.qk_norm = Norm(config.gain_offset + gains, config.norm_eps)
        if spec.rope:
            self.frequencies = inverse_frequencies(spec.rope, spec.head_dim).to(load.device)

    def forward(self, ops: Ops[Matrix], x: Tensor, batch: Batch, cache: BlockCache) -> Tensor:
        assert batch.positions is not None
        assert cache.pages is not None
        spec = self.spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        projected = self.q_k_v(ops, x, self.norm)
        q_k, v, gate = projected.tensor_split([queries + keys, queries + 2 * keys], dim=1)
        if self.qk_norm:
            q_k = ops.normalize(q_k, self.qk_norm, spec.head_dim)
        if self.frequencies is not None:
            q_k = ops.rotate(q_k, batch.positions, self.frequencies, spec.head_dim)
        q, k = q_k.tensor_split([queries], dim=1)
        y = ops.attention(q, k, v, spec.scale or spec.head_dim**-0.5, cache.pages, batch)
        if spec.output_gate:
            y = ops.multiply(y, gate, "sigmoid")
        return self.out(ops, y, residual=x)


def _gates_last(spec: AttentionSpec) -> Tensor:
    rows = torch.arange(2 * (spec.heads + spec.kv_heads) * spec.head_dim)
    interleaved, k_v = rows.tensor_split([2 * spec.heads * spec.head_dim])
    q, gate = interleaved.view(spec.heads, 2, spec.head_dim).unbind(1)
    return torch.cat([q.flatten(), k_v, gate.flatten()])


def inverse_frequencies(rope: Rope, head_dim: int) -> Tensor:
    """In float32, as the models were trained: far into a text, the last bit moves the angle."""
    channels = rope.channels(head_dim)
    plain = 1 / rope.rope_theta ** (torch.arange(0, channels, 2).float() / channels)
    if rope.rope_type == "default":
        return plain
    low, high = rope.low_freq_factor, rope.high_freq_factor
    # Pairs that turn few times in the first window are slowed by `factor`, and quick ones stay.
    turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
    return torch.lerp(plain / rope.factor, plain, ((turns - low) / (high - low)).clamp(0, 1))
