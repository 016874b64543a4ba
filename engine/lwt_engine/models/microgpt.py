"""microgpt, Andrej Karpathy's character model."""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from lwt_engine.models.base import Loader, Model, Shapes, in_each_layer
from lwt_engine.models.cache import Cache
from lwt_engine.ops.interface import Batch, Matrix, Norm
from lwt_engine.shared.configs.microgpt import MicroGPTConfig

_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    q_k_v: Matrix
    out: Matrix
    up: Matrix
    down: Matrix


class MicroGPT(Model[MicroGPTConfig, Matrix]):
    matrix_type = torch.float32
    final_norm = None

    @staticmethod
    def tensor_shapes(config: MicroGPTConfig) -> Shapes:
        dim, vocab = config.dim, config.vocab_size
        layer: Shapes = {f"attn_w{role}": (dim, dim) for role in "qkvo"}
        layer |= {"mlp_fc1": (config.mlp_dim, dim), "mlp_fc2": (dim, config.mlp_dim)}
        outer: Shapes = {"wte": (vocab, dim), "wpe": (config.window, dim), "lm_head": (vocab, dim)}
        return outer | in_each_layer("layer{}.", config.layers, layer)

    def _load(self, load: Loader[Matrix]) -> None:
        def layer(at: str) -> Layer[Matrix]:
            return Layer(
                q_k_v=load.matrix(at + "attn_wq", at + "attn_wk", at + "attn_wv"),
                out=load.matrix(at + "attn_wo"),
                up=load.matrix(at + "mlp_fc1"),
                down=load.matrix(at + "mlp_fc2"),
            )

        self.embedding, self.positions = load.matrix("wte"), load.matrix("wpe")
        self.layers = [layer(f"layer{index}.") for index in range(self.config.layers)]
        self.head = load.matrix("lm_head")
        self.norm = Norm(load.constant(1, self.config.dim), _NORM_EPS)

    def forward(self, tokens: Tensor, batch: Batch, cache: Cache) -> Tensor:
        ops = self.ops
        assert batch.positions is not None
        place = ops.embed(batch.positions[: len(tokens)], self.positions)
        x = ops.add_up(place, 1, residual=ops.embed(tokens, self.embedding))
        x = ops.normalize(x, self.norm, self.config.dim)
        scale = (self.config.dim // self.config.heads) ** -0.5
        for index, layer in enumerate(self.layers):
            q, k, v = ops.linear(x, layer.q_k_v, self.norm).chunk(3, dim=1)
            y = ops.attention(q, k, v, scale, cache.pages(index), batch)
            x = ops.linear(y, layer.out, residual=x)
            y = ops.activate(ops.linear(x, layer.up, self.norm), "relu")
            x = ops.linear(y, layer.down, residual=x)
        return x
