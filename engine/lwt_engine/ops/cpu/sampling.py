"""Sampling with no sort: top_k and top_p each become a least weight, found by bisection."""

from typing import Any, NamedTuple

from numpy import float32, int32

from lwt_engine.ops.cpu.intrinsics import at, bits_at, float_from_bits
from lwt_engine.ops.cpu.jit import Counts, Flags, Floats, Indices, Kernel, inline
from lwt_engine.ops.cpu.scalar import MASKED, exp, greatest
from lwt_engine.ops.interface import NOT_FINITE

_BITS_OF_ONE = int(float32(1).view("int32"))
_EXPONENT = int32(0x7F800000)
_BLOCK = 256


class Sample(NamedTuple):
    logits: Floats
    stride: int
    vocab: int
    slots: Indices
    draws: Floats
    scratch: Floats
    tokens: Indices
    temperature: Floats
    top_k: Indices
    top_p: Floats
    min_p: Floats
    repetition_penalty: Floats
    presence_penalty: Floats
    frequency_penalty: Floats
    bias: Floats
    allowed: Flags
    counts: Counts


@inline
def _is_finite(bits: Counts, size: int) -> bool:
    """From the bits, since the compiler would drop a test of the floats."""
    highest = int32(0)
    for i in range(size):
        highest = max(highest, int32(bits[i] & _EXPONENT))
    return bool(highest != _EXPONENT)


@inline
def _adjust(a: Sample, logits: Floats, slot: int, scores: Floats) -> None:
    """Write the biased, penalized and masked scores."""
    offset = slot * a.vocab
    bias, allowed, counts = at(a.bias, offset), at(a.allowed, offset), at(a.counts, offset)
    penalty = a.repetition_penalty[slot]
    presence, frequency = a.presence_penalty[slot], a.frequency_penalty[slot]
    is_penalized = penalty != 1 or presence != 0 or frequency != 0
    for i in range(a.vocab):
        score = logits[i] + bias[i]
        if is_penalized:
            penalized = score / penalty if score > 0 else score * penalty
            penalized -= presence + frequency * float32(counts[i])
            score = penalized if counts[i] > 0 else score
        scores[i] = score if allowed[i] else MASKED


@inline
def _find(scores: Floats, size: int, best: Any) -> int:
    first = size - 1
    for i in range(size):
        first = min(first, i if scores[i] == best else size)
    return first


@inline
def _measure(weights: Floats, size: int, threshold: Any, by_count: bool) -> Any:
    """The number, or the sum, of the weights that reach `threshold`."""
    total = float32(0)
    for i in range(size):
        amount = float32(1) if by_count else weights[i]
        total += amount if weights[i] >= threshold else float32(0)
    return total


@inline
def _raise_bar(weights: Floats, size: int, threshold: Any, target: Any, by_count: bool) -> Any:
    """The highest bar that leaves a measure of `target`. Positive floats sort as their bits do."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        bar = float_from_bits(middle)
        if bar <= threshold or _measure(weights, size, bar, by_count) >= target:
            low = middle
        else:
            high = middle - 1
    return float_from_bits(low)


@inline
def _draw(weights: Floats, size: int, threshold: Any, draw: float) -> int:
    """Find the block, then the token. Rounding can never select a weight that was cut."""
    remaining = float(draw) * _measure(weights, size, threshold, by_count=False)
    block = 0
    for start in range(0, size, _BLOCK):
        mass = _measure(at(weights, start), min(_BLOCK, size - start), threshold, by_count=False)
        if mass > 0:
            block = start
            if remaining < mass:
                break
            remaining -= mass
    else:
        remaining = float(size)
    token = block
    for i in range(block, min(block + _BLOCK, size)):
        if weights[i] >= threshold and weights[i] > 0:
            token = i
            remaining -= weights[i]
            if remaining < 0:
                break
    return token


@inline
def _choose(a: Sample, row: int, slot: int) -> int:
    scores = weights = at(a.scratch, row * a.vocab)
    _adjust(a, at(a.logits, row * a.stride), slot, scores)
    best = greatest(scores, a.vocab)
    if a.temperature[slot] == 0:
        return _find(scores, a.vocab, best)
    sharpness = float32(1) / a.temperature[slot]
    for i in range(a.vocab):
        weights[i] = exp((scores[i] - best) * sharpness)
    threshold = float32(0)
    if 0 < a.top_k[slot] < a.vocab:
        threshold = _raise_bar(weights, a.vocab, threshold, float32(a.top_k[slot]), by_count=True)
    if a.top_p[slot] < 1:
        target = a.top_p[slot] * _measure(weights, a.vocab, threshold, by_count=False)
        threshold = _raise_bar(weights, a.vocab, threshold, target, by_count=False)
    return _draw(weights, a.vocab, max(threshold, a.min_p[slot]), a.draws[row])


@Kernel
def sample(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    for row in range(start, stop):
        a.tokens[row] = 0
        if a.draws[row] >= 0 and not _is_finite(bits_at(at(a.logits, row * a.stride)), a.vocab):
            a.tokens[row] = NOT_FINITE
        elif a.draws[row] >= 0:
            slot = a.slots[row]
            a.tokens[row] = token = _choose(a, row, slot)
            a.counts[slot * a.vocab + token] += 1
