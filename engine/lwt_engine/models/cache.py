"""The memory that a forward pass reads and advances."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lwt_engine.ops.interface import KVPages
from lwt_engine.shared.configs.base import KVSpec


@dataclass(frozen=True)
class Cache:
    states: Tensor
    """[slots, *state_shape], float32: the part of each sequence that never grows."""
    kv: Tensor | None = None
    """[pages, attention layers, 2, heads, page_size, head_dim]. A page is contiguous, so it is one
    copy. The keys' last two axes are stored the other way round: see `pages`."""

    def pages(self, attention_layer: int) -> KVPages:
        assert self.kv is not None
        keys, values = self.kv[:, attention_layer].unbind(1)
        return KVPages(keys.view(keys.mT.shape), values)


def empty_kv(spec: KVSpec, pages: int, page_size: int, device: torch.device) -> Tensor:
    """Left untouched, so that on a CPU a page costs no memory until it is first used."""
    shape = pages, spec.layers, 2, spec.heads, page_size, spec.head_dim
    return torch.empty(shape, dtype=getattr(torch, spec.dtype), device=device)
