"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from typing import Literal

from msgspec import field

from lwt_engine.shared.configs.base import Keys, Positive, Size
from lwt_engine.shared.configs.blocks import BlockSpec, ConvWidth, MlpSpec, ShortConvSpec
from lwt_engine.shared.configs.decoder import (
    HybridConfig,
    OuterNames,
    layer_range,
    refuse_unless,
    renamed,
)
from lwt_engine.shared.configs.rope import Rope, with_rope

_OLDER_NAMES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class Lfm2Config(HybridConfig, frozen=True, kw_only=True):
    model_type: Literal["lfm2"]
    layer_types: tuple[Literal["conv", "full_attention"], ...]
    intermediate_size: Size
    rope: Rope = field(name="rope_parameters")
    window: Size = field(name="max_position_embeddings", default=128_000)
    norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    conv_width: ConvWidth = field(name="conv_L_cache", default=3)
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive = 1.0
    block_multiple_of: Size = 256

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        refuse_unless(keys, {"block_use_swiglu": (True,), "use_pos_enc": (True,)})
        keys = {"num_key_value_heads": 8} | renamed(keys, _OLDER_NAMES)
        if "layer_types" not in keys:
            layers = layer_range(keys)
            if not isinstance(attending := keys.get("full_attn_idxs", list(layers)), list):
                raise ValueError("full_attn_idxs is not a list")
            keys["layer_types"] = ["full_attention" if i in attending else "conv" for i in layers]
        return with_rope(super().standardize(keys), theta=keys.get("theta", 1e6))

    def layer(self, index: int) -> list[BlockSpec]:
        at = f"model.layers.{index}."
        norm = at + "operator_norm.weight"
        mixer: BlockSpec
        if self.layer_types[index] == "conv":
            mixer = ShortConvSpec(
                norm=norm,
                prefix=at + "conv.",
                channels=self.dim,
                conv_width=self.conv_width,
                bias=self.conv_bias,
            )
        else:
            qk_norms = "q_layernorm", "k_layernorm"
            mixer = self.attention(
                norm, at + "self_attn.", rope=self.rope, qk_norms=qk_norms, out="out_proj"
            )
        mlp = MlpSpec(
            norm=at + "ffn_norm.weight",
            prefix=at + "feed_forward.",
            width=self.mlp_dim,
            inputs=("w1", "w3"),
            out="w2",
        )
        return [mixer, mlp]

    @property
    def mlp_dim(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = int(self.block_ffn_dim_multiplier * (2 * self.intermediate_size // 3))
        return width + -width % self.block_multiple_of

    @property
    def outer_names(self) -> OuterNames:
        return OuterNames(final_norm="model.embedding_norm.weight")
