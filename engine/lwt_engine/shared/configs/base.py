"""A model folder's `config.json`, for each family. Importing this does not import torch."""

import math
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, to_builtins
from msgspec.structs import replace

from lwt_engine.errors import RequestError

MAX_FLOAT32 = 3.4e38

Keys = dict[str, Any]
Size = Annotated[int, Meta(gt=0)]
TokenId = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0, le=MAX_FLOAT32)]
"""And finite: both bounds refuse NaN."""


class SamplingDefaults(Struct, frozen=True, forbid_unknown_fields=True):
    """What an instruction gets when its request is silent."""

    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.3
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.15


class KVSpec(Struct, frozen=True):
    """The keys and values that a model's attention layers keep for each token."""

    layers: int
    heads: int
    head_dim: int
    dtype: Literal["float16", "float32"] = "float16"

    @property
    def bytes_per_token(self) -> int:
        itemsize = {"float16": 2, "float32": 4}[self.dtype]
        return self.layers * 2 * self.heads * self.head_dim * itemsize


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

    @classmethod
    def standardize(cls, keys: Keys) -> Keys:
        """A file's keys as the fields spell them, or a `ValueError` for one that is not served."""
        return keys

    def published(self) -> Keys:
        """The keys of a file that reads back as this config."""
        keys: Keys = to_builtins(self)
        return keys

    def reduced(self) -> Self:
        """With one layer of each kind."""
        return replace(self, layers=1)

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Of one sequence's float32 state. Exports hold it."""
        raise NotImplementedError

    @property
    def kv(self) -> KVSpec | None:
        """None without attention. A model that has it also has a `max_context`."""
        return None

    @property
    def max_context(self) -> int | None:
        """The most tokens that a state can read. One more can be sampled after the last."""
        return None

    @property
    def gated_layers(self) -> list[int]:
        """Those whose state decays by gates, which a trace reports."""
        return []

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
