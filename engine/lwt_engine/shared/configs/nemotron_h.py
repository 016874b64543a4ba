"""The dense models of Nemotron-H: each layer is one of Mamba-2, attention and an MLP."""

import re
from typing import Literal

from msgspec import field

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
    OuterNames,
    Silu,
    refuse_unless,
    renamed,
)
from lwt_engine.shared.configs.mamba2 import BACKBONE

_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8}
_OLDER_NAMES = {
    "layer_types": "layers_block_type",
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp"}


class NemotronHConfig(HybridConfig, frozen=True, kw_only=True):
    """Attention has no RoPE, whatever `rope_theta` a file has."""

    model_type: Literal["nemotron_h"]
    layer_types: tuple[
        Literal["mamba", "linear_attention", "attention", "full_attention", "mlp"], ...
    ] = field(name="layers_block_type")
    mlp_dim: Size = field(name="intermediate_size")
    window: Size = field(name="max_position_embeddings", default=4096)
    norm_eps: Positive = field(name="layer_norm_epsilon", default=1e-5)
    mlp_hidden_act: Literal["relu2", "relu", "silu"] = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: Silu = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: ConvWidth = 4
    use_bias: bool = False
    use_conv_bias: bool = True
    time_step_limit: StepLimit = NO_STEP_LIMIT

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        keys = _DEFAULTS | renamed(keys, _OLDER_NAMES)
        # `transformers` builds neither of these biases, so nothing says where they would go.
        biases = {"attention_bias": (False,), "mamba_proj_bias": (False, keys.get("use_bias"))}
        refuse_unless(keys, biases)
        pattern = keys.get("hybrid_override_pattern")
        if "layers_block_type" not in keys and isinstance(pattern, str):
            if others := set(pattern) - _LETTERS.keys():
                raise ValueError(
                    f"hybrid_override_pattern holds {min(others)!r}, but only M, * and - are "
                    "served, and no experts"
                )
            keys["layers_block_type"] = [_LETTERS[letter] for letter in pattern]
        if isinstance(kinds := keys.get("layers_block_type"), list):
            keys["num_hidden_layers"] = len(kinds)
        return super().standardize(keys)

    def layer(self, index: int) -> list[BlockSpec]:
        at = f"backbone.layers.{index}."
        norm, prefix = at + "norm.weight", at + "mixer."
        block: BlockSpec
        match self.layer_types[index]:
            case "attention" | "full_attention":
                block = self.attention(norm, prefix)
            case "mlp":
                block = MlpSpec(
                    norm=norm,
                    prefix=prefix,
                    width=self.mlp_dim,
                    activation=self.mlp_hidden_act,
                    gated=False,
                    bias=self.mlp_bias,
                    inputs=("up_proj",),
                )
            case _:
                block = Mamba2Spec(
                    norm=norm,
                    prefix=prefix,
                    heads=self.mamba_num_heads,
                    head_dim=self.mamba_head_dim,
                    groups=self.n_groups,
                    state_size=self.ssm_state_size,
                    conv_width=self.conv_kernel,
                    step_limit=self.time_step_limit,
                    bias=self.use_bias,
                    conv_bias=self.use_conv_bias,
                )
        return [block]

    def tensor_name(self, stored: str) -> str | None:
        if stored.startswith("mtp."):
            return None
        return re.sub(r"^model\.", "backbone.", stored).replace(".embedding.", ".embeddings.")

    @property
    def outer_names(self) -> OuterNames:
        return BACKBONE
