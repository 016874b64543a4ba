"""The blocks that a decoder is a list of: their sizes, their tensors' names and their states."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lwt_engine.shared.configs.base import MAX_FLOAT32
from lwt_engine.shared.configs.rope import Rope

ConvWidth = Annotated[int, Meta(ge=2)]
StepLimit = tuple[Annotated[float, Meta(le=MAX_FLOAT32)], Annotated[float, Meta(ge=0)] | None]
"""The one place for infinity, where it means no clamp."""
NO_STEP_LIMIT = (0.0, math.inf)


class BlockSpec(Struct, frozen=True, kw_only=True):
    """A block adds a function of the normed residual stream to that stream."""

    norm: str
    """The name of that norm's gain."""
    prefix: str
    """Of the names of its other tensors."""

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """Of the parts of a sequence's state that are this block's."""
        return []

    @property
    def gates(self) -> int:
        return 0


class AttentionSpec(BlockSpec, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    scale: float | None = None
    """By default, one over the square root of `head_dim`."""
    bias: bool = False
    qk_norms: tuple[str, str] | None = None
    output_gate: bool = False
    """Each head's rows of `q_proj` are then its query's, followed by its gate's."""
    out: str = "o_proj"

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.head_dim < 1:
            raise ValueError("num_attention_heads exceeds hidden_size")
        if self.rope and (self.rope.channels(self.head_dim) or 1) % 2:
            raise ValueError("head_dim times partial_rotary_factor is not an even number")


class MlpSpec(BlockSpec, frozen=True, kw_only=True):
    width: int
    activation: Literal["silu", "relu", "relu2"] = "silu"
    gated: bool = True
    bias: bool = False
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    """Joined, they hold the gate's rows, if any, and then the others."""
    out: str = "down_proj"


class Mamba2Spec(BlockSpec, frozen=True, kw_only=True):
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_width: int
    step_limit: StepLimit
    bias: bool
    conv_bias: bool

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError("the Mamba layers' num_heads is not a multiple of n_groups")
        min_step, max_step = self.step_limit
        if max_step is not None and min_step > max_step:
            raise ValueError("time_step_limit is not in ascending order")

    @property
    def inner_dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_dim(self) -> int:
        return self.inner_dim + 2 * self.groups * self.state_size

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        recurrent = self.groups, self.heads // self.groups, self.state_size, self.head_dim
        return [recurrent, (self.conv_width - 1, self.conv_dim)]

    @property
    def gates(self) -> int:
        return self.heads


class DeltaSpec(BlockSpec, frozen=True, kw_only=True):
    """Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")

    @property
    def inner_dim(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.inner_dim

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        grid = self.key_heads, self.value_heads // self.key_heads
        return [(*grid, self.key_dim, self.value_dim), (self.conv_width - 1, self.conv_dim)]

    @property
    def gates(self) -> int:
        return self.value_heads


class ShortConvSpec(BlockSpec, frozen=True, kw_only=True):
    channels: int
    conv_width: int
    bias: bool

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        return [(self.conv_width - 1, self.channels)]
