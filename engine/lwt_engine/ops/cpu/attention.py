"""Causal attention over pages, with an online softmax.

A context is cut into spans of `_SPAN` tokens, which are dealt in turn to `SPLITS` splits. `attend`
sums each split on its own, so that threads can share one long context, and `merge` joins them.
Position alone fixes that order, so prefill and decode give the same bits in any batch.

A query is one row's query head. Those that share a key head are numbered row by row, and go
through the products together, so each key and value is loaded once for several.
"""

from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at, stack_floats
from lwt_engine.ops.cpu.jit import Floats, Kernel, inline
from lwt_engine.ops.cpu.page_products import PageProduct, multiply_page
from lwt_engine.ops.cpu.pages import Pages, locate
from lwt_engine.ops.cpu.scalar import MASKED, exp, greatest
from lwt_engine.ops.cpu.sequences import overlapping, rows_within
from lwt_engine.ops.cpu.target import CACHE_LINE, TALL_WIDTH, TILE_ROWS

SPLITS = 8
MAX_QUERIES = 8 * TILE_ROWS
"""That a cell takes through a span at once."""
_SPAN = 512
# Scores are masked up to a multiple of this, so that their loops have no scalar remainder.
_SCORE_BLOCK = 64
_SCORE_STRIDE = _SPAN + TALL_WIDTH
_SCORE_FLOATS = MAX_QUERIES * _SCORE_STRIDE

# What a query has from one split: its highest score, the sum of its weights, and from the next
# cache line on, its weighted sum of values.
_BEST, _TOTAL, _SUMS = 0, 1, CACHE_LINE // 4


def partial_size(head_dim: int) -> int:
    return _SUMS + head_dim + -head_dim % TALL_WIDTH


class Attention(NamedTuple):
    q: Floats
    q_stride: int
    scale: float
    pages: Pages
    group: int
    partials: Floats
    """[key heads, SPLITS, queries, partial_size]"""
    queries: int
    partial_size: int
    scaled_q: Floats
    """[key heads, queries, head_dim]"""
    out: Floats


@inline
def _partial(a: Attention, head: int, split: int, query: int) -> Floats:
    return at(a.partials, ((head * SPLITS + split) * a.queries + query) * a.partial_size)


@inline
def _scaled_q(a: Attention, head: int, query: int) -> Floats:
    return at(a.scaled_q, (head * a.queries + query) * a.pages.head_dim)


@inline
def _context(a: Attention, query: int) -> int:
    """How many tokens it sees."""
    return int(a.pages.positions[query // a.group]) + 1


@inline
def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@Kernel
def scale_queries(arguments: Any, start: int, stop: int, head: int) -> None:
    """Also lays a key head's queries end to end, as the products need them."""
    a = arguments[0]
    size, scale = a.group * a.pages.head_dim, float32(a.scale)
    for row in range(start, stop):
        q, out = at(a.q, row * a.q_stride + head * size), _scaled_q(a, head, row * a.group)
        for i in range(size):
            out[i] = q[i] * scale


@inline
def _weigh(a: Attention, scores: Floats, visible: int, tokens: int, partial: Floats) -> None:
    """Turn a span's scores into weights, and bring the earlier spans' sums to their scale."""
    padded = _round_up(visible, _SCORE_BLOCK)
    for i in range(visible, padded):
        scores[i] = MASKED
    for i in range(padded, tokens):
        scores[i] = 0
    if visible == 0:
        return
    best, total = max(partial[_BEST], greatest(scores, padded)), float32(0)
    for i in range(padded):
        scores[i] = weight = exp(scores[i] - best)
        total += weight
    kept = exp(partial[_BEST] - best)
    partial[_BEST], partial[_TOTAL] = best, partial[_TOTAL] * kept + total
    for i in range(_SUMS, a.partial_size):
        partial[i] *= kept


@inline
def _attend_span(
    a: Attention, sequence: int, head: int, queries: range, span: range, partials: Floats
) -> None:
    p, scores = a.pages, stack_floats(_SCORE_FLOATS)
    step = min(p.page_size, _SPAN)
    _, first_values = locate(p, sequence, head, span.start)
    for first in range(span.start, span.stop, step):
        keys, _ = locate(p, sequence, head, first)
        next_keys, _ = locate(p, sequence, head, min(first + step, span.stop - 1))
        to_scores = PageProduct(
            x=_scaled_q(a, head, queries.start),
            x_stride=p.head_dim,
            matrix=keys,
            matrix_stride=p.page_size,
            out=at(scores, first - span.start),
            out_stride=_SCORE_STRIDE,
            rows=len(queries),
            depth=p.head_dim,
            # Unwritten keys spoil only their own scores, which `_weigh` overwrites.
            width=min(step, _round_up(span.stop - first, TALL_WIDTH)),
            accumulate=False,
            next_matrix=next_keys if first + step < span.stop else first_values,
        )
        multiply_page(to_scores)
    for i in range(len(queries)):
        visible = min(max(_context(a, queries.start + i) - span.start, 0), len(span))
        partial = at(partials, i * a.partial_size)
        _weigh(a, at(scores, i * _SCORE_STRIDE), visible, len(span), partial)
    for first in range(span.start, span.stop, step):
        _, values = locate(p, sequence, head, first)
        _, next_values = locate(p, sequence, head, min(first + step, span.stop - 1))
        to_sums = PageProduct(
            x=at(scores, first - span.start),
            x_stride=_SCORE_STRIDE,
            matrix=values,
            matrix_stride=p.head_dim,
            out=at(partials, _SUMS),
            out_stride=a.partial_size,
            rows=len(queries),
            depth=min(step, span.stop - first),
            width=p.head_dim,
            accumulate=True,
            next_matrix=next_values if first + step < span.stop else values,
        )
        multiply_page(to_sums)


@inline
def _attend_split(a: Attention, sequence: int, head: int, split: int, queries: range) -> None:
    context, partials = _context(a, queries.stop - 1), _partial(a, head, split, queries.start)
    if context <= split * _SPAN:
        return
    for i in range(len(queries) * a.partial_size):
        partials[i] = 0
    for i in range(len(queries)):
        partials[i * a.partial_size + _BEST] = MASKED
    for first in range(split * _SPAN, context, SPLITS * _SPAN):
        span = range(first, min(first + _SPAN, context))
        _attend_span(a, sequence, head, queries, span, partials)


@Kernel
def attend(arguments: Any, start: int, stop: int, column: int) -> None:
    """A column is one split of one key head."""
    a = arguments[0]
    head, split = divmod(column, SPLITS)
    for sequence in overlapping(a.pages.sequences, start, stop):
        rows = rows_within(a.pages.sequences, sequence, start, stop)
        end = rows.stop * a.group
        for first in range(rows.start * a.group, end, MAX_QUERIES):
            _attend_split(a, sequence, head, split, range(first, min(first + MAX_QUERIES, end)))


@Kernel
def merge(arguments: Any, start: int, stop: int, head: int) -> None:
    a = arguments[0]
    size, factors = a.pages.head_dim, stack_floats(SPLITS)
    for query in range(start * a.group, stop * a.group):
        splits = min((_context(a, query) + _SPAN - 1) // _SPAN, SPLITS)
        best, total = MASKED, float32(0)
        for split in range(splits):
            best = max(best, _partial(a, head, split, query)[_BEST])
        for split in range(splits):
            partial = _partial(a, head, split, query)
            factors[split] = exp(partial[_BEST] - best)
            total += factors[split] * partial[_TOTAL]
        row, member = divmod(query, a.group)
        out = at(a.out, ((row * a.pages.heads + head) * a.group + member) * size)
        for i in range(size):
            out[i] = 0
        for split in range(splits):
            sums, share = at(_partial(a, head, split, query), _SUMS), factors[split] / total
            for i in range(size):
                out[i] += share * sums[i]
