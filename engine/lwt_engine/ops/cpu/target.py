"""What the kernels take from the processor that they are compiled for."""

from numba.core.registry import cpu_target

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()


def _has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


CACHE_LINE = 64

WIDTH, TALL_WIDTH = (64, 64) if _has("avx512f") else (32, 16)
"""Floats in a vector. `WIDTH` spans four registers or more, so that even one row hides the
latency of an FMA. `TILE_ROWS` vectors of `TALL_WIDTH` fit in the registers, beside one more."""
TILE_ROWS = 6

WIDENS_HALVES = _has("f16c") or not _TRIPLE.startswith("x86")

VNNI_LANES = 16 if _has("avx512vnni") else 8 if _has("avxvnni") else 0
"""Of the instruction that adds four products of bytes to each lane, if there is one."""
