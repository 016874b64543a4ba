"""The text model of Qwen3.5 and its successors: Gated DeltaNet, with attention in a few layers."""

import re
from typing import ClassVar, Literal

from msgspec import field

from lwt_engine.shared.configs.base import Keys, Positive, Size
from lwt_engine.shared.configs.blocks import BlockSpec, ConvWidth, DeltaSpec, MlpSpec
from lwt_engine.shared.configs.decoder import (
    HybridConfig,
    OuterNames,
    Silu,
    layer_range,
    refuse_unless,
)
from lwt_engine.shared.configs.rope import Rope, with_rope

_DEFAULTS = {"head_dim": 256, "num_key_value_heads": 4, "eos_token_id": 248044}
_ONLY_SERVED_AT: Keys = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "mlp_only_layers": ([],),
}


class Qwen35Config(HybridConfig, frozen=True, kw_only=True):
    model_type: Literal["qwen3_5", "qwen3_5_text"]
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    mlp_dim: Size = field(name="intermediate_size")
    rope: Rope = field(name="rope_parameters")
    window: Size = field(name="max_position_embeddings", default=32768)
    norm_eps: Positive = field(name="rms_norm_eps", default=1e-6)
    hidden_act: Silu = "silu"
    attention_bias: bool = False
    linear_conv_kernel_dim: ConvWidth = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    gain_offset: ClassVar[float] = 1

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        if not isinstance(text := keys.get("text_config", {}), dict):
            raise ValueError("text_config is not an object")
        # Either level may say it. A head that the checkpoint holds is used in any case.
        is_tied = keys.get("tie_word_embeddings") or text.get("tie_word_embeddings", False)
        outer = {"model_type": keys["model_type"], "tie_word_embeddings": is_tied}
        keys = _DEFAULTS | keys | text | outer
        refuse_unless(keys, _ONLY_SERVED_AT)
        if "layer_types" not in keys:
            interval = keys.get("full_attention_interval", 4)
            if not isinstance(interval, int) or interval < 1:
                raise ValueError("full_attention_interval is not a positive integer")
            keys["layer_types"] = [
                "linear_attention" if (index + 1) % interval else "full_attention"
                for index in layer_range(keys)
            ]
        return with_rope(super().standardize(keys), theta=1e4, partial_rotary_factor=0.25)

    def published(self) -> Keys:
        text: Keys = super().published() | {"model_type": "qwen3_5_text"}
        # Left out, it would be 0.25.
        text["rope_parameters"]["partial_rotary_factor"] = self.rope.partial_rotary_factor
        if self.model_type == "qwen3_5_text":
            return text
        outer = {"model_type": self.model_type, "tie_word_embeddings": self.tie_word_embeddings}
        return outer | {"text_config": text}

    def layer(self, index: int) -> list[BlockSpec]:
        at = f"{self._root}layers.{index}."
        norm = at + "input_layernorm.weight"
        mixer: BlockSpec
        if self.layer_types[index] == "full_attention":
            mixer = self.attention(
                norm,
                at + "self_attn.",
                rope=self.rope,
                bias=self.attention_bias,
                qk_norms=("q_norm", "k_norm"),
                output_gate=True,
            )
        else:
            mixer = DeltaSpec(
                norm=norm,
                prefix=at + "linear_attn.",
                key_heads=self.linear_num_key_heads,
                value_heads=self.linear_num_value_heads,
                key_dim=self.linear_key_head_dim,
                value_dim=self.linear_value_head_dim,
                conv_width=self.linear_conv_kernel_dim,
            )
        norm = at + "post_attention_layernorm.weight"
        return [mixer, MlpSpec(norm=norm, prefix=at + "mlp.", width=self.mlp_dim)]

    def tensor_name(self, stored: str) -> str | None:
        """A text-only save may have either prefix."""
        if stored.startswith(("model.visual.", "mtp.")):
            return None
        return re.sub(r"^model\.(language_model\.)*", self._root, stored)

    @property
    def outer_names(self) -> OuterNames:
        return OuterNames(self._root + "embed_tokens.weight", self._root + "norm.weight")

    @property
    def _root(self) -> str:
        return "model.language_model." if self.model_type == "qwen3_5" else "model."
