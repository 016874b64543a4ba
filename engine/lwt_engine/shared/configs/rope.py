"""RoPE's settings, which `transformers` has spelled in several ways."""

import json
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lwt_engine.shared.configs.base import Keys, Positive, Size

# For text, the three positions of M-RoPE are equal, which makes it plain RoPE.
_OF_IMAGES = "mrope_section", "mrope_interleaved"
_ALSO_AT_THE_TOP = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"


class Rope(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    rope_theta: Positive
    rope_type: Literal["default", "llama3"] = "default"
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    # The rest are llama3's, and are 0 where a file has none.
    factor: Positive = 0
    low_freq_factor: Positive = 0
    high_freq_factor: Positive = 0
    original_max_position_embeddings: Size = 0

    def __post_init__(self) -> None:
        is_whole = self.factor and self.original_max_position_embeddings
        is_ordered = 0 < self.low_freq_factor < self.high_freq_factor
        if self.rope_type == "llama3" and not (is_whole and is_ordered):
            raise ValueError(
                "rope_type llama3 needs factor, original_max_position_embeddings, "
                "and a low_freq_factor below its high_freq_factor"
            )

    def channels(self, head_dim: int) -> int:
        """How many of a head's turn."""
        return int(head_dim * self.partial_rotary_factor)


def with_rope(keys: Keys, theta: float, partial_rotary_factor: float | None = None) -> Keys:
    """All of RoPE's keys gathered under `rope_parameters`, given a family's defaults.

    A family with no `partial_rotary_factor` turns whole heads.
    """
    source = "rope_scaling" if keys.get("rope_scaling") else "rope_parameters"
    if not isinstance(nested := keys.get(source, {}), dict):
        raise ValueError(f"{source} is not an object")
    rope: Keys = {"rope_theta": theta, "partial_rotary_factor": partial_rotary_factor or 1.0}
    rope |= {key: keys[key] for key in _ALSO_AT_THE_TOP if key in keys}
    rope |= {
        key: nested[key] for key in nested if key not in _OF_IMAGES and nested[key] is not None
    }
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "llama3"):
        raise ValueError(
            f"the rope_type in {source} is {json.dumps(kind)}, "
            "but only default and llama3 are served"
        )
    if partial_rotary_factor is None and rope["partial_rotary_factor"] != 1:
        raise ValueError("a partial_rotary_factor other than 1 is not served in this family")
    return keys | {"rope_parameters": rope}
