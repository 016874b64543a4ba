"""How a program finds its part of the work."""

import triton
import triton.language as tl


@triton.jit
def tile(axis: tl.constexpr, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's indices along an axis, and which are real. The rest repeat the last."""
    indices = tl.program_id(axis) * BLOCK + tl.arange(0, BLOCK)
    return tl.minimum(indices, size - 1), indices < size


@triton.jit
def span(starts: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """The first row of a sequence, and the end of its rows."""
    return tl.load(starts + sequence).to(tl.int32), tl.load(starts + sequence + 1).to(tl.int32)
