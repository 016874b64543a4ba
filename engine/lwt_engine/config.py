"""A model folder's `config.json`, for each family. Importing this does not import torch."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from lwt_engine.errors import ModelError, RequestError
from lwt_engine.files import read_json

Size = Annotated[int, Meta(gt=0)]
TokenId = Annotated[int, Meta(ge=0)]
Epsilon = Annotated[float, Meta(gt=0)]

QkMap = Literal["none", "silu", "elu+1", "l2"]
Merge = Literal["concat", "sum", "bare_sum"]
HeadNorm = Literal["none", "each_bank", "after_sum"]
RouterSoftmax = Literal["chosen", "all"]


class SamplingDefaults(Struct, frozen=True, forbid_unknown_fields=True):
    """What an instruction gets when its request is silent."""

    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.3
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.15


class ModelConfig(Struct, frozen=True, kw_only=True):
    """All that is known of a model outside its own family's module."""

    model_type: str
    vocab_size: Size
    layers: Size
    bos_token_id: TokenId
    eos_token_id: TokenId
    template: Literal["alpaca"] | None = None
    sampling: SamplingDefaults = SamplingDefaults()

    def __post_init__(self) -> None:
        if max(self.bos_token_id, self.eos_token_id) >= self.vocab_size:
            raise ValueError("bos_token_id and eos_token_id must be below vocab_size")

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Of one sequence's float32 state. Exports hold it."""
        raise NotImplementedError

    @property
    def max_context(self) -> int | None:
        """The most tokens that a state can read. One more can be sampled after the last."""
        return None

    @property
    def timescales(self) -> int:
        """A trace reports a layer's gates in this many equal runs, and calls each a bank."""
        return 0

    @property
    def state_bytes(self) -> int:
        return 4 * math.prod(self.state_shape)

    def check_tokens(self, tokens: Collection[int]) -> None:
        if tokens and not (min(tokens) >= 0 and max(tokens) < self.vocab_size):
            raise RequestError(f"This model's token ids run from 0 to {self.vocab_size - 1}.")


class LWTConfig(ModelConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Unknown keys are refused: one that changed the wiring must not be silently ignored."""

    model_type: Literal["lwt"]
    format: Literal[1]
    dim: Size
    heads: Size
    head_dim: Size
    banks: Size
    experts: Size
    active_experts: Size
    expert_dim: Size
    norm_eps: Epsilon
    gate: Literal["head", "channel"] = "head"
    """What each bank has a gate for."""
    qk_map: QkMap = "none"
    merge: Merge = "concat"
    """Of the banks. A bare sum has no output projection."""
    head_norm: HeadNorm = "none"
    router_softmax: RouterSoftmax = "chosen"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.active_experts > self.experts:
            raise ValueError("active_experts exceeds experts")
        if self.merge == "bare_sum" and self.dim != self.heads * self.head_dim:
            raise ValueError("a bare_sum needs dim to be heads times head_dim")
        if self.merge == "concat" and self.head_norm == "after_sum":
            raise ValueError("head_norm is after_sum, but the banks are not summed")

    @property
    def state_shape(self) -> tuple[int, int, int, int, int]:
        return self.layers, self.banks, self.heads, self.head_dim, self.head_dim

    @property
    def timescales(self) -> int:
        return self.banks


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


class MicroGPTConfig(ModelConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model_type: Literal["microgpt"]
    format: Literal[1]
    dim: Size
    mlp_dim: Size
    window: Size
    heads: Size = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % self.heads:
            raise ValueError(f"a width of {self.dim} does not divide into {self.heads} heads")

    @property
    def state_shape(self) -> tuple[int, int, int, int, int]:
        """Each layer's keys and values."""
        return self.layers, 2, self.window, self.heads, self.dim // self.heads

    @property
    def max_context(self) -> int:
        return self.window


CONFIGS: dict[str, type[ModelConfig]] = {
    "lwt": LWTConfig,
    "mamba2": Mamba2Config,
    "microgpt": MicroGPTConfig,
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    keys = read_json(path)
    if "ssm_cfg" in keys:
        raise ModelError(
            f"{path} is of an original Mamba release, which has no tokenizer; "
            "serve its conversion for transformers, whose model_type is mamba2."
        )
    if not isinstance(family := keys.get("model_type"), str) or family not in CONFIGS:
        raise ModelError(
            f"The model_type in {path} is {json.dumps(family)}, "
            f"but only these are served: {', '.join(CONFIGS)}."
        )
    try:
        return msgspec.convert(_plain(keys), CONFIGS[family])
    except msgspec.ValidationError as error:
        raise ModelError(f"Cannot read {path} as a config of {family}: {error}.") from error


def _plain(keys: dict[str, Any]) -> dict[str, Any]:
    """`transformers` writes null for what is unset, and may list several tokens that end a text."""
    plain = {key: value for key, value in keys.items() if value is not None}
    if isinstance(ends := plain.get("eos_token_id"), list) and ends:
        plain["eos_token_id"] = ends[0]
    return plain
