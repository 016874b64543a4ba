"""The model of every family that is a list of blocks: embed, run the blocks, apply the head."""

import math
from collections.abc import Collection, Iterator
from itertools import count
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from lwt_engine.models.base import Loader, Model, Shapes
from lwt_engine.models.blocks.attention import Attention
from lwt_engine.models.blocks.base import Block, BlockCache
from lwt_engine.models.blocks.delta import Delta
from lwt_engine.models.blocks.mamba2 import Mamba2
from lwt_engine.models.blocks.mlp import Mlp
from lwt_engine.models.blocks.short_conv import ShortConv
from lwt_engine.models.cache import Cache
from lwt_engine.ops.interface import Batch, Matrix, Norm
from lwt_engine.shared.configs import blocks as specs
from lwt_engine.shared.configs.decoder import DecoderConfig

BLOCKS: dict[type[specs.BlockSpec], type[Block[Any, Any]]] = {
    specs.AttentionSpec: Attention,
    specs.DeltaSpec: Delta,
    specs.Mamba2Spec: Mamba2,
    specs.MlpSpec: Mlp,
    specs.ShortConvSpec: ShortConv,
}


class Decoder(Model[DecoderConfig, Matrix]):
    @staticmethod
    def tensor_shapes(config: DecoderConfig) -> Shapes:
        names, table = config.outer_names, (config.vocab_size, config.dim)
        shapes: Shapes = {names.embedding: table, names.final_norm: (config.dim,)}
        if not config.tie_word_embeddings:
            shapes[names.head] = table
        for spec in config.blocks:
            own = BLOCKS[type(spec)].tensor_shapes(spec, config.dim)
            shapes[spec.norm] = (config.dim,)
            shapes |= {spec.prefix + name: shape for name, shape in own.items()}
        return shapes

    @staticmethod
    def stored_names(
        config: DecoderConfig, names: Collection[str]
    ) -> tuple[DecoderConfig, dict[str, str]]:
        """A tied matrix may be stored under either name, or both."""
        stored = {ours: name for name in names if (ours := config.tensor_name(name))}
        embedding, _, head = config.outer_names
        if config.tie_word_embeddings and head in stored and embedding not in stored:
            stored[embedding] = stored.pop(head)
        if head in stored:
            config = replace(config, tie_word_embeddings=False)
        return config, stored

    def _load(self, load: Loader[Matrix]) -> None:
        config = self.config
        names, multipliers = config.outer_names, config.multipliers
        # Multiplying what every block adds is the same as dividing the embedding once, since only
        # norms read the stream, and they see its scale through their epsilon alone.
        embedding_scale = multipliers.embedding / multipliers.residual
        eps = config.norm_eps / multipliers.residual**2

        def stream_norm(name: str, scale: float = 1) -> Norm:
            return Norm(scale * (config.gain_offset + load.floats(name)), eps)

        # The largest come first, while there is most room for their copies.
        self.embedding = load.matrix(names.embedding)
        self.head = self.embedding if config.tie_word_embeddings else load.matrix(names.head)
        self.embedding_scale = None
        if embedding_scale != 1:
            self.embedding_scale = load.constant(embedding_scale, config.dim)[None]
        self.blocks = [
            BLOCKS[type(spec)](spec, stream_norm(spec.norm), config, load) for spec in config.blocks
        ]
        self.final_norm = stream_norm(names.final_norm, multipliers.logits)

    def forward(self, tokens: Tensor, batch: Batch, cache: Cache) -> Tensor:
        x = self.ops.embed(tokens, self.embedding)
        if self.embedding_scale is not None:
            x = self.ops.multiply(x, self.embedding_scale)
        for block, views in zip(self.blocks, self._views(cache), strict=True):
            x = block.forward(self.ops, x, batch, views)
        return x

    def _views(self, cache: Cache) -> Iterator[BlockCache]:
        flat = cache.states.flatten(1)
        offsets, attention_layers = iter(self.config.state_offsets), count()
        for spec in self.config.blocks:
            states = [
                flat.narrow(1, next(offsets), math.prod(shape)).view(-1, *shape)
                for shape in spec.state_shapes
            ]
            attends = isinstance(spec, specs.AttentionSpec)
            yield BlockCache(states, cache.pages(next(attention_layers)) if attends else None)
