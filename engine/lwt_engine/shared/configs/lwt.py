"""LWT's config."""

from typing import Literal

from lwt_engine.shared.configs.base import ModelConfig, Positive, Size

QkMap = Literal["none", "silu", "elu+1", "l2"]
Merge = Literal["concat", "sum", "bare_sum"]
HeadNorm = Literal["none", "each_bank", "after_sum"]
RouterSoftmax = Literal["chosen", "all"]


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
    norm_eps: Positive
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
    def gated_layers(self) -> list[int]:
        return list(range(self.layers))

    @property
    def timescales(self) -> int:
        return self.banks
