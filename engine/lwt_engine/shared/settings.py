"""The choices of where and how to compute. Importing this does not import torch."""

from typing import Literal, NamedTuple

Device = Literal["auto", "gpu", "cpu"]

WeightFormat = Literal["float16", "int8"]

ComputePath = Literal["graphs", "kernels", "torch", "cpu"]
"""The Triton kernels as graphs, or launched one by one; plain torch on the GPU; the CPU kernels."""

PATHS: dict[Device, tuple[ComputePath, ...]] = {
    "auto": ("graphs", "kernels", "cpu"),
    "gpu": ("graphs", "kernels", "torch"),
    "cpu": ("cpu",),
}
"""Tried in this order, until one gives the reference's results."""

PAGE_SIZE = 64
"""Tokens in a page of keys and values. Stores hold pages, so it must stay as it is."""
MAX_TRACED_TOKENS = 8192
MAX_SLOTS = 1024
DEFAULT_POOL_BYTES = 2 << 30


class Budgets(NamedTuple):
    """Bytes of snapshots."""

    memory: int
    gpu: int


NO_SNAPSHOTS = Budgets(0, 0)


def pages_for(tokens: int, page_size: int = PAGE_SIZE) -> int:
    return -(-tokens // page_size)
