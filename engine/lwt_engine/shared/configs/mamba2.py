"""Mamba-2."""

from typing import ClassVar, Literal

from msgspec import field

from lwt_engine.shared.configs.base import Positive, Size, TokenId
from lwt_engine.shared.configs.blocks import (
    NO_STEP_LIMIT,
    BlockSpec,
    ConvWidth,
    Mamba2Spec,
    StepLimit,
)
from lwt_engine.shared.configs.decoder import DecoderConfig, OuterNames, Silu

BACKBONE = OuterNames("backbone.embeddings.weight", "backbone.norm_f.weight")


class Mamba2Config(DecoderConfig, frozen=True, kw_only=True):
    """As `transformers` writes it, with that library's defaults."""

    model_type: Literal["mamba2"]
    heads: Size = field(name="num_heads", default=128)
    head_dim: Size = 64
    state_size: Size = 128
    groups: Size = field(name="n_groups", default=8)
    conv_kernel: ConvWidth = 4
    norm_eps: Positive = field(name="layer_norm_epsilon", default=1e-5)
    time_step_limit: StepLimit = NO_STEP_LIMIT
    hidden_act: Silu = "silu"
    use_bias: bool = False
    use_conv_bias: bool = True
    bos_token_id: TokenId = 0
    eos_token_id: TokenId = 2

    # Stored states have no gaps.
    state_alignment: ClassVar[int] = 1

    def layer(self, index: int) -> list[BlockSpec]:
        at = f"backbone.layers.{index}."
        mixer = Mamba2Spec(
            norm=at + "norm.weight",
            prefix=at + "mixer.",
            heads=self.heads,
            head_dim=self.head_dim,
            groups=self.groups,
            state_size=self.state_size,
            conv_width=self.conv_kernel,
            step_limit=self.time_step_limit,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
        )
        return [mixer]

    def tensor_name(self, stored: str) -> str:
        return stored.replace(".embedding.", ".embeddings.")

    @property
    def outer_names(self) -> OuterNames:
        return BACKBONE

    @property
    def inner_dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def state_shape(self) -> tuple[int, int]:
        """A layer's recurrent states, then the last inputs of its convolution."""
        return self.layers, self.state_offsets[-1] // self.layers
