"""Sampling with no sort: top_k and top_p each become a least weight, found by bisection.

As that bar rises, the blocks of tokens that are wholly below it are dropped, so that most of the
bisection reads a small part of a large vocabulary.
"""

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
    columns: int
    weights: Floats
    """[columns, vocab]. This and the next two are scratch space for `Candidates`."""
    peaks: Floats
    first_tokens: Indices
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


class Candidates(NamedTuple):
    """The blocks that are left, end to end and in order."""

    weights: Floats
    peaks: Floats
    """Each whole block's highest weight. A short last block is never dropped."""
    first_tokens: Indices
    size: int


@inline
def max_blocks(vocab: int) -> int:
    return vocab // _BLOCK + 1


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
def _drop_below(c: Candidates, bar: Any) -> Candidates:
    """Only if that halves them, since the rest must move."""
    whole = c.size // _BLOCK
    if 2 * _measure(c.peaks, whole, bar, by_count=True) >= whole:
        return c
    size = 0
    for block in range(whole + 1):
        if block == whole or c.peaks[block] >= bar:
            source, place = at(c.weights, block * _BLOCK), size // _BLOCK
            c.peaks[place], c.first_tokens[place] = c.peaks[block], c.first_tokens[block]
            count = min(_BLOCK, c.size - block * _BLOCK)
            for i in range(count):
                c.weights[size + i] = source[i]
            size += count
    return Candidates(c.weights, c.peaks, c.first_tokens, size)


@inline
def _raise_bar(
    c: Candidates, threshold: Any, target: Any, by_count: bool
) -> tuple[Candidates, Any]:
    """The highest bar that leaves a measure of `target`. Positive floats sort as their bits do."""
    low, high = 0, _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        bar = float_from_bits(middle)
        if bar <= threshold or _measure(c.weights, c.size, bar, by_count) >= target:
            low, c = middle, _drop_below(c, bar)
        else:
            high = middle - 1
    return c, float_from_bits(low)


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
def _choose(a: Sample, row: int, slot: int, column: int) -> int:
    scores = weights = at(a.weights, column * a.vocab)
    _adjust(a, at(a.logits, row * a.stride), slot, scores)
    best = greatest(scores, a.vocab)
    if a.temperature[slot] == 0:
        return _find(scores, a.vocab, best)
    sharpness = float32(1) / a.temperature[slot]
    for i in range(a.vocab):
        weights[i] = exp((scores[i] - best) * sharpness)
    blocks, has_top_k = max_blocks(a.vocab), 0 < a.top_k[slot] < a.vocab
    peaks, first_tokens = at(a.peaks, column * blocks), at(a.first_tokens, column * blocks)
    c, threshold = Candidates(weights, peaks, first_tokens, a.vocab), float32(0)
    for block in range(blocks):
        first_tokens[block] = block * _BLOCK
    if has_top_k or a.top_p[slot] < 1:
        for block in range(a.vocab // _BLOCK):
            peaks[block] = greatest(at(weights, block * _BLOCK), _BLOCK)
    if has_top_k:
        c, threshold = _raise_bar(c, threshold, float32(a.top_k[slot]), by_count=True)
    if a.top_p[slot] < 1:
        target = a.top_p[slot] * _measure(weights, c.size, threshold, by_count=False)
        c, threshold = _raise_bar(c, threshold, target, by_count=False)
    drawn = _draw(weights, c.size, max(threshold, a.min_p[slot]), a.draws[row])
    return int(first_tokens[drawn // _BLOCK]) + drawn % _BLOCK


@Kernel
def sample(arguments: Any, _start: int, rows: int, column: int) -> None:
    """The rows are dealt to the columns in turn."""
    a = arguments[0]
    for row in range(column, rows, a.columns):
        a.tokens[row] = 0
        if a.draws[row] >= 0 and not _is_finite(bits_at(at(a.logits, row * a.stride)), a.vocab):
            a.tokens[row] = NOT_FINITE
        elif a.draws[row] >= 0:
            slot = a.slots[row]
            a.tokens[row] = token = _choose(a, row, slot, column)
            a.counts[slot * a.vocab + token] += 1
