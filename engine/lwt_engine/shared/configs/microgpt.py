"""microgpt's config."""

from typing import Literal

from lwt_engine.shared.configs.base import KVSpec, ModelConfig, Size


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
    def state_shape(self) -> tuple[int]:
        return (0,)

    @property
    def kv(self) -> KVSpec:
        return KVSpec(self.layers, self.heads, self.dim // self.heads, "float32")

    @property
    def max_context(self) -> int:
        return self.window
