"""The gated recurrence, in place in the slot pool.

A program owns some value channels of one state, and keeps them in registers for a whole sequence.
`Q`, `K`, `V`, `GATE`, `BETA` and `STATES` are strides along [row, A, B, channel], and 0 where
shared. With a `beta`, the update is the delta rule.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from lwt_engine.ops.gpu.chunked_recurrence import CHUNK_TOKENS, scan
from lwt_engine.ops.gpu.indexing import cell_offset, cell_outputs, span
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
    beta: Tensor | None,
) -> Tensor:
    _, outer, inner, key_size, value_size = states.shape
    y = stage.arena.empty(len(q), outer, inner, value_size)
    shared = {
        "q": q,
        "k": k,
        "v": v,
        "log_gate": log_gate,
        "beta": beta,
        "scale": scale,
        "states": states,
        "starts": batch.starts,
        "slots": batch.slots,
        "y": y,
        "Q": grid_strides(q),
        "K": grid_strides(k),
        "V": grid_strides(v),
        "GATE": grid_strides(log_gate),
        "BETA": None if beta is None else grid_strides(beta),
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
                CHUNK=CHUNK_TOKENS,
                num_warps=4 if beta is None else 8,
            )
    return y


@triton.jit
def step(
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
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    GATE: tl.constexpr,
    BETA: tl.constexpr,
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
    places = (
        states + slot * STATES[0] + cell_offset(STATES, INNER) + keys * VALUE_SIZE + values[None, :]
    )
    state = tl.load(places, is_key & is_value[None, :], other=0.0)
    for token in range(first, end):
        query = tl.load(q + token * Q[0] + cell_offset(Q, INNER) + keys * Q[3], is_key, other=0.0)
        key = tl.load(k + token * K[0] + cell_offset(K, INNER) + keys * K[3], is_key, other=0.0)
        value = tl.load(
            v + token * V[0] + cell_offset(V, INNER) + values * V[3], is_value, other=0.0
        )
        gates = log_gate + token * GATE[0] + cell_offset(GATE, INNER)
        gate = tl.load(gates + keys * GATE[3], is_key, other=0.0) if GATE[3] else tl.load(gates)
        state *= tl.exp(gate)
        if beta is not None:
            strength = tl.load(beta + token * BETA[0] + cell_offset(BETA, INNER))
            value = strength * (value - tl.sum(key * state, 0))
        state += key * value[None, :]
        tl.store(
            cell_outputs(y, token, VALUE_SIZE) + values, scale * tl.sum(query * state, 0), is_value
        )
    # Where threads share an element, all must have read it before one writes it.
    tl.debug_barrier()
    tl.store(places, state, is_key & is_value[None, :])
