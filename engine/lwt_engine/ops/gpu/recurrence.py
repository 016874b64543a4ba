"""The gated recurrence, in place in the slot pool.

A program owns some value channels of one state, and keeps them in registers for a whole sequence.
`Q`, `K`, `V`, `GATE` and `STATES` are strides along [row, A, B, channel], and 0 where shared.
"""

# Tuples grow here, and Triton cannot compile the annotation that would say so.
# mypy: disable-error-code="assignment, var-annotated, misc"

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from lwt_engine.ops.gpu.indexing import span
from lwt_engine.ops.gpu.program import EXACT_ROWS, RecordedStage
from lwt_engine.ops.interface import Batch, grid_strides

_STATE_ELEMENTS_PER_PROGRAM = 4096
_ANY_LENGTH = 1 << 30
_SCAN_VALUES = 32
_SCAN_SEQUENCES_AT_ONCE = 8


def record_recurrence(
    stage: RecordedStage,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_gate: Tensor,
    scale: float,
    states: Tensor,
    batch: Batch,
) -> Tensor:
    _, outer, inner, key_size, value_size = states.shape
    y = stage.arena.empty(len(q), outer, inner, value_size)
    shared = {
        "q": q,
        "k": k,
        "v": v,
        "log_gate": log_gate,
        "scale": scale,
        "states": states,
        "starts": batch.starts,
        "slots": batch.slots,
        "y": y,
        "Q": grid_strides(q),
        "K": grid_strides(k),
        "V": grid_strides(v),
        "GATE": grid_strides(log_gate),
        "STATES": grid_strides(states),
        "INNER": inner,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
    }
    keys = next_power_of_2(key_size)
    # The chunked form of a gate for each channel is no matrix product, and no faster.
    scans = not batch.is_decode and log_gate.shape[3] == 1
    longest_stepped = EXACT_ROWS if scans else _ANY_LENGTH
    for bucket in stage.buckets:
        sequences, elements = bucket.max_sequences(batch), _STATE_ELEMENTS_PER_PROGRAM
        if bucket.is_exact:
            # A few sequences fill a GPU only if their states are cut finely.
            elements //= 4
        values = min(cdiv(elements, keys), next_power_of_2(value_size))
        grid = cdiv(value_size, values), outer * inner, sequences
        bucket.add(step, grid, **shared, KEYS=keys, VALUES=values, LONGEST=longest_stepped)
        if bucket.rows > longest_stepped:
            lanes = min(sequences, _SCAN_SEQUENCES_AT_ONCE)
            bucket.add(
                scan,
                (cdiv(value_size, _SCAN_VALUES), outer * inner, lanes),
                **shared,
                sequences=sequences,
                BAND=16,
                VALUES=_SCAN_VALUES,
                LONGER_THAN=longest_stepped,
                CHUNK=16,
                num_warps=4,
            )
    return y


@triton.jit
def _cell(STRIDES: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """The offset of this program's state within a row."""
    return tl.program_id(1) // INNER * STRIDES[1] + tl.program_id(1) % INNER * STRIDES[2]


@triton.jit
def _outputs(y: tl.tensor, tokens: tl.tensor, VALUE_SIZE: tl.constexpr) -> tl.tensor:
    return y + (tokens * tl.num_programs(1) + tl.program_id(1)) * VALUE_SIZE


@triton.jit
def step(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_gate: tl.tensor,
    scale: float,
    states: tl.tensor,
    starts: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    GATE: tl.constexpr,
    STATES: tl.constexpr,
    INNER: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    LONGEST: tl.constexpr,
) -> None:
    """A token at a time, for the sequences of at most `LONGEST` tokens."""
    sequence = tl.program_id(2)
    first, end = span(starts, sequence)
    slot = tl.load(slots + sequence)
    if (end == first) | (end - first > LONGEST):
        return
    keys, values = tl.arange(0, KEYS)[:, None], tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = keys < KEY_SIZE, values < VALUE_SIZE
    places = states + slot * STATES[0] + _cell(STATES, INNER) + keys * VALUE_SIZE + values[None, :]
    state = tl.load(places, is_key & is_value[None, :], other=0.0)
    for token in range(first, end):
        query = tl.load(q + token * Q[0] + _cell(Q, INNER) + keys * Q[3], is_key, other=0.0)
        key = tl.load(k + token * K[0] + _cell(K, INNER) + keys * K[3], is_key, other=0.0)
        value = tl.load(v + token * V[0] + _cell(V, INNER) + values * V[3], is_value, other=0.0)
        gates = log_gate + token * GATE[0] + _cell(GATE, INNER)
        gate = tl.load(gates + keys * GATE[3], is_key, other=0.0) if GATE[3] else tl.load(gates)
        state = tl.exp(gate) * state + key * value[None, :]
        tl.store(
            _outputs(y, token, VALUE_SIZE) + values, scale * tl.sum(query * state, 0), is_value
        )
    # Where threads share an element, all must have read it before one writes it.
    tl.debug_barrier()
    tl.store(places, state, is_key & is_value[None, :])


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    # NVIDIA's default, tf32, is inexact, and RDNA lacks it.
    return tl.dot(a, b, total, input_precision="ieee")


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


@triton.jit(do_not_specialize=["sequences"])
def scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_gate: tl.tensor,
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
    q, k = q + _cell(Q, INNER) + keys[None, :] * Q[3], k + _cell(K, INNER) + keys[None, :] * K[3]
    v, log_gate = v + _cell(V, INNER) + values * V[3], log_gate + _cell(GATE, INNER)
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        first, end = span(starts, sequence)
        if end - first > LONGER_THAN:
            places = states + tl.load(slots + sequence) * STATES[0] + _cell(STATES, INNER)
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
                attention, recalled = tl.zeros_like(between), tl.zeros_like(value)
                key_bands, updated = (), ()
                for top in tl.static_range(0, KEY_SIZE, BAND):
                    real = (rows < end) & (top + keys[None, :] < KEY_SIZE)
                    query = tl.load(q + rows * Q[0] + top * Q[3], real, other=0.0)
                    key = tl.trans(tl.load(k + rows * K[0] + top * K[3], real, other=0.0))
                    attention = _dot(query, key, attention)
                    recalled = _dot(query, bands[top // BAND], recalled)
                    key_bands += (key,)
                result = scale * _dot(attention * between, value, recalled * from_start)
                tl.store(_outputs(y, rows, VALUE_SIZE) + values, result, (rows < end) & is_value)
                # Only after the store, or the operands of all the products are live at once.
                surviving, kept = value * at_end, tl.exp(tl.sum(gate))
                for band in tl.static_range(len(bands)):
                    updated += (_dot(key_bands[band], surviving, kept * bands[band]),)
                bands = updated

            for top in tl.static_range(0, KEY_SIZE, BAND):
                inside = (top + keys[:, None] < KEY_SIZE) & is_value
                tl.store(places + top * VALUE_SIZE, bands[top // BAND], inside)
