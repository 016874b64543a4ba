"""What the families that are lists of blocks have in common. Keys are those of `transformers`."""

import json
import math
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from msgspec import Meta, field
from msgspec.structs import replace

from lwt_engine.shared.configs.base import Keys, KVSpec, ModelConfig, Size
from lwt_engine.shared.configs.blocks import AttentionSpec, BlockSpec

MAX_LAYERS = 10_000

Silu = Literal["silu", "swish"]
"""Two names for one function."""

# Keys that change the arithmetic in any family, each with the values at which it does not.
_ONLY_SERVED_AT: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "per_layer_config": ({},),
    "is_causal": (True,),
    "rope_interleaved": (False,),
    "attention_chunk_size": (),
    "num_experts": (0,),
}


class OuterNames(NamedTuple):
    """Of the tensors outside the layers."""

    embedding: str = "model.embed_tokens.weight"
    final_norm: str = "model.norm.weight"
    head: str = "lm_head.weight"


class Multipliers(NamedTuple):
    embedding: float = 1
    residual: float = 1
    """Of what each block adds."""
    logits: float = 1


class DecoderConfig(ModelConfig, frozen=True, kw_only=True, dict=True):
    layers: Annotated[int, Meta(gt=0, le=MAX_LAYERS)] = field(name="num_hidden_layers")
    dim: Size = field(name="hidden_size")
    norm_eps: float
    tie_word_embeddings: bool = False

    state_alignment: ClassVar[int] = 16
    """In floats: each part of a state starts on a cache line."""
    gain_offset: ClassVar[float] = 0
    """Added to the stored gains of the residual stream's norms, and of queries' and keys'."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # Making the blocks checks their sizes.
        _ = self.blocks

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        refuse_unless(keys, _ONLY_SERVED_AT)
        return keys

    def layer(self, index: int) -> list[BlockSpec]:
        raise NotImplementedError

    def tensor_name(self, stored: str) -> str | None:
        """What a checkpoint's tensor is called here. None for one that text has no use for."""
        return stored

    @property
    def outer_names(self) -> OuterNames:
        return OuterNames()

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers()

    @cached_property
    def blocks(self) -> list[BlockSpec]:
        return [block for index in range(self.layers) for block in self.layer(index)]

    @cached_property
    def state_offsets(self) -> list[int]:
        """Where each part of each block's state starts, and then the size of the whole."""
        sizes = (math.prod(shape) for block in self.blocks for shape in block.state_shapes)
        return [0, *accumulate(size + -size % self.state_alignment for size in sizes)]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return (self.state_offsets[-1],)

    @property
    def gated_layers(self) -> list[int]:
        return [i for i in range(self.layers) if any(block.gates for block in self.layer(i))]

    @property
    def timescales(self) -> int:
        return max(block.gates for block in self.blocks)


class AttentionConfig(DecoderConfig, frozen=True, kw_only=True):
    """Of a family that has attention layers."""

    heads: Size = field(name="num_attention_heads")
    kv_heads: Size = field(name="num_key_value_heads")
    head_dim: Size
    window: Size = field(name="max_position_embeddings")

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        if keys.get("use_sliding_window", True):
            refuse_unless(keys, {"sliding_window": ()})
        defaults = {"eos_token_id": 2, "bos_token_id": keys.get("eos_token_id", 1)}
        match keys:
            case {"hidden_size": int(dim), "num_attention_heads": int(heads)} if heads > 0:
                defaults |= {"num_key_value_heads": heads, "head_dim": dim // heads}
        return defaults | super().standardize(keys)

    def attention(self, norm: str, prefix: str, **options: Any) -> AttentionSpec:
        sizes: Keys = {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}
        return AttentionSpec(norm=norm, prefix=prefix, **sizes | options)

    @cached_property
    def _attention_layers(self) -> int:
        return sum(isinstance(block, AttentionSpec) for block in self.blocks)

    @property
    def kv(self) -> KVSpec | None:
        layers = self._attention_layers
        return KVSpec(layers, self.kv_heads, self.head_dim) if layers else None

    @property
    def max_context(self) -> int:
        return self.window


class HybridConfig(AttentionConfig, frozen=True, kw_only=True):
    """Of a family whose layers are of several kinds."""

    layer_types: tuple[str, ...]

    def __post_init__(self) -> None:
        if len(self.layer_types) != self.layers:
            raise ValueError("layer_types does not have num_hidden_layers entries")
        super().__post_init__()

    def reduced(self) -> Self:
        kinds = tuple(dict.fromkeys(self.layer_types))
        return replace(self, layers=len(kinds), layer_types=kinds)


def refuse_unless(keys: Keys, served: dict[str, tuple[Any, ...]]) -> None:
    """Each of these keys must be absent, null, or one of its values."""
    for key, values in served.items():
        if key in keys and keys[key] not in values:
            shown = "set" if isinstance(keys[key], dict) else json.dumps(keys[key])
            raise ValueError(f"{key} is {shown}, which is not served")


def renamed(keys: Keys, names: dict[str, str]) -> Keys:
    """As in `transformers`, a key under its older name wins."""
    return keys | {new: keys[old] for old, new in names.items() if old in keys}


def layer_range(keys: Keys) -> range:
    """For working out `layer_types`. A count that is not valid is left to the field to refuse."""
    count = keys.get("num_hidden_layers")
    return range(count if isinstance(count, int) and count <= MAX_LAYERS else 0)
