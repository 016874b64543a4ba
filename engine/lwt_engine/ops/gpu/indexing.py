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


@triton.jit
def cell_offset(STRIDES: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """The offset, within a row, of this program's cell in a recurrence's grid of states."""
    return tl.program_id(1) // INNER * STRIDES[1] + tl.program_id(1) % INNER * STRIDES[2]


@triton.jit
def cell_outputs(y: tl.tensor, tokens: tl.tensor, VALUE_SIZE: tl.constexpr) -> tl.tensor:
    return y + (tokens * tl.num_programs(1) + tl.program_id(1)) * VALUE_SIZE
