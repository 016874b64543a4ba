"""Mamba-2's config."""

import math
from typing import Annotated, Literal

from msgspec import Meta, field

from lwt_engine.shared.configs.base import Epsilon, ModelConfig, Size, TokenId


class Mamba2Config(ModelConfig, frozen=True, kw_only=True):
    """As `transformers` writes it, with that library's defaults."""

    model_type: Literal["mamba2"]
    layers: Size = field(name="num_hidden_layers")
    dim: Size = field(name="hidden_size")
    heads: Size = field(name="num_heads", default=128)
    head_dim: Size = 64
    state_size: Size = 128
    groups: Size = field(name="n_groups", default=8)
    conv_kernel: Annotated[int, Meta(ge=2)] = 4
    norm_eps: Epsilon = field(name="layer_norm_epsilon", default=1e-5)
    time_step_limit: tuple[float, float | None] = (0, math.inf)
    hidden_act: Literal["silu", "swish"] = "silu"
    use_bias: bool = False
    use_conv_bias: bool = True
    tie_word_embeddings: bool = False
    bos_token_id: TokenId = 0
    eos_token_id: TokenId = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.groups:
            raise ValueError("num_heads is not a multiple of n_groups")

    @property
    def timescales(self) -> int:
        return self.heads

    @property
    def inner_dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_dim(self) -> int:
        return self.inner_dim + 2 * self.groups * self.state_size

    @property
    def state_shape(self) -> tuple[int, int]:
        """A layer's recurrent states, then the last inputs of its convolution."""
        recurrent = self.inner_dim * self.state_size
        return self.layers, recurrent + (self.conv_kernel - 1) * self.conv_dim
