"""Llama, and models in its form such as SmolLM2: attention in every layer, and no state."""

from typing import Literal

from msgspec import field

from lwt_engine.shared.configs.base import Keys, Positive, Size
from lwt_engine.shared.configs.blocks import BlockSpec, MlpSpec
from lwt_engine.shared.configs.decoder import AttentionConfig, Silu, refuse_unless
from lwt_engine.shared.configs.rope import Rope, with_rope


class LlamaConfig(AttentionConfig, frozen=True, kw_only=True):
    model_type: Literal["llama"]
    mlp_dim: Size = field(name="intermediate_size")
    rope: Rope = field(name="rope_parameters")
    window: Size = field(name="max_position_embeddings", default=2048)
    norm_eps: Positive = field(name="rms_norm_eps", default=1e-6)
    hidden_act: Silu = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: tuple[Literal["full_attention"], ...] | None = None

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        refuse_unless(keys, {"num_local_experts": (0,)})
        return with_rope(super().standardize(keys), theta=1e4)

    def layer(self, index: int) -> list[BlockSpec]:
        at = f"model.layers.{index}."
        attention = self.attention(
            at + "input_layernorm.weight",
            at + "self_attn.",
            rope=self.rope,
            bias=self.attention_bias,
        )
        norm = at + "post_attention_layernorm.weight"
        mlp = MlpSpec(norm=norm, prefix=at + "mlp.", width=self.mlp_dim, bias=self.mlp_bias)
        return [attention, mlp]

    def tensor_name(self, stored: str) -> str | None:
        """Older files hold RoPE's frequencies, which follow from the config."""
        return None if stored.endswith(".rotary_emb.inv_freq") else stored
