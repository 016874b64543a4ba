"""The dense models of Granite 4.0: Mamba-2 or attention, then an MLP, with four multipliers."""

from typing import Annotated, Literal

from msgspec import Meta, field

from lwt_engine.shared.configs.base import Keys, Positive, Size
from lwt_engine.shared.configs.blocks import (
    NO_STEP_LIMIT,
    BlockSpec,
    ConvWidth,
    Mamba2Spec,
    MlpSpec,
    StepLimit,
)
from lwt_engine.shared.configs.decoder import (
    HybridConfig,
    Multipliers,
    Silu,
    layer_range,
    refuse_unless,
    renamed,
)
from lwt_engine.shared.configs.rope import Rope, with_rope

Multiplier = Annotated[float, Meta(ge=1e-6, le=1e6)]
"""Bounded so that their ratios and squares stay well inside float32."""

_MAMBA = "mamba", "linear_attention"


class GraniteConfig(HybridConfig, frozen=True, kw_only=True):
    model_type: Literal["granitemoehybrid"]
    layer_types: tuple[Literal["mamba", "linear_attention", "attention", "full_attention"], ...]
    mlp_dim: Size = field(name="shared_intermediate_size", default=1024)
    num_local_experts: Literal[0] = 0
    position_embedding_type: Literal["nope", "rope"] = "nope"
    rope: Rope = field(name="rope_parameters", default=Rope(rope_theta=1e4))
    window: Size = field(name="max_position_embeddings", default=2048)
    norm_eps: Positive = field(name="rms_norm_eps", default=1e-6)
    hidden_act: Silu = "silu"
    attention_bias: bool = False
    embedding_multiplier: Multiplier = 1.0
    residual_multiplier: Multiplier = 1.0
    attention_multiplier: Multiplier = 1.0
    logits_scaling: Multiplier = 1.0
    mamba_expand: Size = 2
    mamba_n_heads: Size = 128
    mamba_d_head: Size | Literal["auto"] = "auto"
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: ConvWidth = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimit = NO_STEP_LIMIT

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        defaults = {"num_local_experts": 8, "layer_types": ["mamba" for _ in layer_range(keys)]}
        keys = defaults | renamed(keys, {"layers_block_type": "layer_types"})
        refuse_unless(keys, {"num_local_experts": (0,), "normalization_function": ("rmsnorm",)})
        return with_rope(super().standardize(keys), theta=1e4)

    def layer(self, index: int) -> list[BlockSpec]:
        at = f"model.layers.{index}."
        norm = at + "input_layernorm.weight"
        mixer: BlockSpec
        if self.layer_types[index] in _MAMBA:
            mixer = self._mamba(norm, at + "mamba.")
        else:
            mixer = self.attention(
                norm,
                at + "self_attn.",
                rope=self.rope if self.position_embedding_type == "rope" else None,
                scale=self.attention_multiplier,
                bias=self.attention_bias,
            )
        mlp = MlpSpec(
            norm=at + "post_attention_layernorm.weight",
            prefix=at + "shared_mlp.",
            width=self.mlp_dim,
            inputs=("input_linear",),
            out="output_linear",
        )
        return [mixer, mlp]

    def _mamba(self, norm: str, prefix: str) -> Mamba2Spec:
        head_dim, rest = divmod(self.mamba_expand * self.dim, self.mamba_n_heads)
        if rest or self.mamba_d_head not in ("auto", head_dim):
            raise ValueError(
                "mamba_n_heads times mamba_d_head is not mamba_expand times hidden_size"
            )
        return Mamba2Spec(
            norm=norm,
            prefix=prefix,
            heads=self.mamba_n_heads,
            head_dim=head_dim,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            conv_width=self.mamba_d_conv,
            step_limit=self.time_step_limit,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
        )

    @property
    def multipliers(self) -> Multipliers:
        return Multipliers(
            self.embedding_multiplier, self.residual_multiplier, 1 / self.logits_scaling
        )
