"""Sampling with no sort, a program for each row: top_k and top_p each become a least weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lwt_engine.ops.gpu.program import RecordedStage
from lwt_engine.ops.interface import NOT_FINITE, SamplerState

_NOT_FINITE = tl.constexpr(NOT_FINITE)
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_MAX_BLOCK = 8192


def record_sample(
    stage: RecordedStage, logits: Tensor, slots: Tensor, draws: Tensor, state: SamplerState
) -> Tensor:
    rows, vocab = logits.shape
    scratch, chosen = stage.arena.empty(rows, vocab), stage.arena.empty(rows, dtype=torch.int64)
    block = min(triton.next_power_of_2(vocab), _MAX_BLOCK)
    for bucket in stage.buckets:
        bucket.add(
            sample,
            (bucket.rows,),
            logits=logits,
            slots=slots,
            draws=draws,
            scratch=scratch,
            chosen=chosen,
            count=stage.count,
            **vars(state),
            STRIDE=logits.stride(0),
            VOCAB=vocab,
            BLOCK=block,
            BLOCKS=triton.next_power_of_2(triton.cdiv(vocab, block)),
            num_warps=16,
        )
    return chosen


@triton.jit
def _kept(
    weights: tl.tensor,
    block: tl.tensor,
    threshold: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    weight = tl.load(weights + tokens, tokens < VOCAB, other=0.0)
    return tl.where(weight >= threshold, weight, 0.0)


@triton.jit
def _measure(
    weights: tl.tensor,
    threshold: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The number, or the sum, of the weights that reach `threshold`."""
    totals = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.cdiv(VOCAB, BLOCK)):
        weight = _kept(weights, block, threshold, VOCAB, BLOCK)
        totals += (weight > 0).to(tl.float32) if BY_COUNT else weight
    return tl.sum(totals)


@triton.jit
def _raise_bar(
    weights: tl.tensor,
    threshold: tl.tensor,
    target: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest bar that leaves a measure of `target`. Positive floats sort as their bits do."""
    low, high = threshold.to(tl.int32, bitcast=True), tl.full((), _BITS_OF_ONE, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        bar = middle.to(tl.float32, bitcast=True)
        enough = _measure(weights, bar, BY_COUNT, VOCAB, BLOCK) >= target
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _locate(masses: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The place at which the running sum passes `target`, and how far into it that is.

    Rounding can never select a mass of zero, and NaN selects place 0.
    """
    places = tl.arange(0, masses.shape[0])
    passed = (masses > 0) & (tl.cumsum(masses, 0) > target)
    last = tl.max(tl.where(masses > 0, places, 0))
    place = tl.min(tl.where(passed, places, last))
    return place, target - tl.sum(tl.where(places < place, masses, 0.0))


@triton.jit
def _draw(
    weights: tl.tensor,
    threshold: tl.tensor,
    draw: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Find the block, then the token."""
    masses = tl.zeros((BLOCKS,), tl.float32)
    for block in range(tl.cdiv(VOCAB, BLOCK)):
        mass = tl.sum(_kept(weights, block, threshold, VOCAB, BLOCK))
        masses = tl.where(tl.arange(0, BLOCKS) == block, mass, masses)
    found, remaining = _locate(masses, draw * tl.sum(masses))
    place, _ = _locate(_kept(weights, found, threshold, VOCAB, BLOCK), remaining)
    return found * BLOCK + place


@triton.jit
def sample(
    logits: tl.tensor,
    slots: tl.tensor,
    draws: tl.tensor,
    scratch: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    repetition_penalty: tl.tensor,
    presence_penalty: tl.tensor,
    frequency_penalty: tl.tensor,
    bias: tl.tensor,
    allowed: tl.tensor,
    counts: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    slot, draw = tl.load(slots + row), tl.load(draws + row)
    if draw < 0:
        tl.store(chosen + row, 0)
        return

    weights, penalty = scratch + row * VOCAB, tl.load(repetition_penalty + slot)
    presence, frequency = tl.load(presence_penalty + slot), tl.load(frequency_penalty + slot)
    best, token = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.int32)
    broken = tl.zeros((), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        real, places = tokens < VOCAB, slot * VOCAB + tokens
        logit = tl.load(logits + row * STRIDE + tokens, real, other=0.0)
        broken |= tl.max(tl.where(tl.abs(logit) < float("inf"), 0, 1))
        score = logit + tl.load(bias + places, real)
        drawn = tl.load(counts + places, real)
        penalized = score * tl.where(score > 0, 1 / penalty, penalty)
        score = tl.where(drawn > 0, penalized - (presence + frequency * drawn), score)
        eligible = real & tl.load(allowed + places, real) & (score > -float("inf"))
        score = tl.where(eligible, score, -float("inf"))
        tl.store(weights + tokens, score, real)
        peak, place = tl.max(score, 0, return_indices=True)
        best, token = tl.maximum(peak, best), tl.where(peak > best, start + place, token)

    if broken != 0:
        tl.store(chosen + row, _NOT_FINITE)
        return

    heat = tl.load(temperature + slot)
    if heat != 0:
        # Threads read what other threads of this program write.
        tl.debug_barrier()
        for start in range(0, VOCAB, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            score = tl.load(weights + tokens, tokens < VOCAB)
            tl.debug_barrier()
            tl.store(weights + tokens, tl.exp((score - best) * (1 / heat)), tokens < VOCAB)
        tl.debug_barrier()
        threshold, max_kept = tl.zeros((), tl.float32), tl.load(top_k + slot)
        if (max_kept > 0) & (max_kept < VOCAB):
            threshold = _raise_bar(weights, threshold, max_kept.to(tl.float32), True, VOCAB, BLOCK)
        max_mass = tl.load(top_p + slot)
        if max_mass < 1:
            target = max_mass * _measure(weights, threshold, False, VOCAB, BLOCK)
            threshold = _raise_bar(weights, threshold, target, False, VOCAB, BLOCK)
        threshold = tl.maximum(threshold, tl.load(min_p + slot))
        token = _draw(weights, threshold, draw, VOCAB, BLOCK, BLOCKS)

    tl.store(chosen + row, token)
    tl.atomic_add(counts + slot * VOCAB + token, 1, sem="relaxed")
