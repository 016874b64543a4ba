"""The recurrence for prompts, as matrix products over chunks of tokens.

The arguments and the layout are those of `recurrence.py`, which records this kernel.
"""

# Tuples grow here, and Triton cannot compile the annotation that would say so.
# mypy: disable-error-code="assignment, var-annotated, misc"

import triton
import triton.language as tl

from lwt_engine.ops.gpu.indexing import cell_offset, cell_outputs, span
from lwt_engine.ops.gpu.matmul import exact_dot

CHUNK_TOKENS = 16
_JOINS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)


@triton.jit
def _decays(gate: tl.tensor) -> tl.tensor:
    """What is left, from token to token [to, from], from the chunk's start, and at its end.

    Each is a sum over exactly the tokens that it spans. A quotient of running products would
    overflow at short half-lives, and a difference of running sums would lose digits.
    """
    order = tl.arange(0, gate.shape[0])
    later_gates = tl.where(order[:, None] > order[None, :], gate[:, None], 0.0)
    between = tl.where(order[:, None] >= order[None, :], tl.exp(tl.cumsum(later_gates, 0)), 0.0)
    return between, tl.exp(tl.cumsum(gate, 0))[:, None], tl.exp(tl.sum(later_gates, 0))[:, None]


@triton.jit
def _solve(lower: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`x` such that `x + lower · x = right`, reading only below the diagonal of `lower`.

    The inverses of the diagonal blocks are joined in pairs until one is left. A power series is
    shorter, but its terms reach thousands and cancel when a key repeats.
    """
    rows, columns = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(rows == columns, 1.0, 0.0)
    # Unrolled: a loop here keeps the operands of the products before it live, and they spill.
    for level in tl.static_range(_JOINS):
        size = 1 << level
        is_joint = (rows // size == columns // size + 1) & (rows // size % 2 == 1)
        joined = exact_dot(inverse, tl.where(is_joint, -lower, 0.0), tl.zeros_like(inverse))
        inverse = exact_dot(joined, inverse, inverse)
    return exact_dot(inverse, right, tl.zeros_like(right))


@triton.jit(do_not_specialize=["sequences"])
def scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_gate: tl.tensor,
    beta: tl.tensor,
    scale: float,
    states: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    sequences: int,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    GATE: tl.constexpr,
    BETA: tl.constexpr,
    STATES: tl.constexpr,
    INNER: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BAND: tl.constexpr,
    VALUES: tl.constexpr,
    LONGER_THAN: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A chunk at a time, for the longer sequences. Its gate is one number for a state.

    The state is held as bands of `BAND` key channels: deeper float32 products spill on RDNA.
    Few sequences of a batch are long, so each program looks through several.
    """
    keys, values = tl.arange(0, BAND), tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    is_value = values < VALUE_SIZE
    q, k = (
        q + cell_offset(Q, INNER) + keys[None, :] * Q[3],
        k + cell_offset(K, INNER) + keys[None, :] * K[3],
    )
    v, log_gate = v + cell_offset(V, INNER) + values * V[3], log_gate + cell_offset(GATE, INNER)
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        first, end = span(starts, sequence)
        if end - first > LONGER_THAN:
            places = states + tl.load(slots + sequence) * STATES[0] + cell_offset(STATES, INNER)
            places += keys[:, None] * VALUE_SIZE + values
            bands = ()
            for top in tl.static_range(0, KEY_SIZE, BAND):
                inside = (top + keys[:, None] < KEY_SIZE) & is_value
                bands += (tl.load(places + top * VALUE_SIZE, inside, other=0.0),)

            for start in range(first, end, CHUNK):
                tokens = start + tl.arange(0, CHUNK)
                rows = tokens[:, None]
                gate = tl.load(log_gate + tokens * GATE[0], tokens < end, other=0.0)
                value = tl.load(v + rows * V[0], (rows < end) & is_value, other=0.0)
                between, from_start, at_end = _decays(gate)
                overlaps, found = tl.zeros_like(between), tl.zeros_like(value)
                attention, recalled = tl.zeros_like(between), tl.zeros_like(value)
                key_bands, updated = (), ()
                for top in tl.static_range(0, KEY_SIZE, BAND):
                    real = (rows < end) & (top + keys[None, :] < KEY_SIZE)
                    query = tl.load(q + rows * Q[0] + top * Q[3], real, other=0.0)
                    key = tl.trans(tl.load(k + rows * K[0] + top * K[3], real, other=0.0))
                    attention = exact_dot(query, key, attention)
                    recalled = exact_dot(query, bands[top // BAND], recalled)
                    if beta is not None:
                        overlaps = exact_dot(tl.trans(key), key, overlaps)
                        found = exact_dot(tl.trans(key), bands[top // BAND], found)
                    key_bands += (key,)
                if beta is not None:
                    # A token writes its value less what its key finds: in the state before the
                    # chunk, and in what the chunk's earlier tokens wrote.
                    betas = beta + rows * BETA[0] + cell_offset(BETA, INNER)
                    strength = tl.load(betas, rows < end, other=0.0)
                    surprise = strength * (value - found * from_start)
                    value = _solve(strength * overlaps * between, surprise)
                result = scale * exact_dot(attention * between, value, recalled * from_start)
                tl.store(
                    cell_outputs(y, rows, VALUE_SIZE) + values, result, (rows < end) & is_value
                )
                # Only after the store, or the operands of all the products are live at once.
                surviving, kept = value * at_end, tl.exp(tl.sum(gate))
                for band in tl.static_range(len(bands)):
                    updated += (exact_dot(key_bands[band], surviving, kept * bands[band]),)
                bands = updated

            for top in tl.static_range(0, KEY_SIZE, BAND):
                inside = (top + keys[:, None] < KEY_SIZE) & is_value
                tl.store(places + top * VALUE_SIZE, bands[top // BAND], inside)
