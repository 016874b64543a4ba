"""Routed experts. Tokens are sorted by expert, so each chosen expert's weights are read once.

A token with `active` experts makes that many assignments; `sorted` buffers have a row for each.
"""

import math
from typing import Any, NamedTuple

from numpy import float32

from lwt_engine.ops.cpu.intrinsics import at
from lwt_engine.ops.cpu.jit import Floats, Indices, Kernel, inline
from lwt_engine.ops.cpu.matmul import Product, multiply_panel
from lwt_engine.ops.cpu.scalar import inverse_rms, tanh
from lwt_engine.ops.cpu.target import WIDTH


class Routing(NamedTuple):
    experts: int
    active: int
    softmax_over_all: int
    chosen: Indices
    """[tokens, active]: each assignment's expert."""
    weights: Floats
    """[tokens, active]"""
    places: Indices
    """[tokens, active]: each assignment's sorted row."""
    bounds: Indices
    """[experts + 1]: expert `e` owns sorted rows `bounds[e]:bounds[e + 1]`."""


class Route(NamedTuple):
    routing: Routing
    scores: Floats
    x: Floats
    size: int
    sorted_x: Floats


@inline
def _choose(r: Routing, scores: Floats, chosen: Indices, weights: Floats) -> None:
    """The best by insertion, and their softmax."""
    experts, active = r.experts, r.active
    for expert in range(experts):
        rank = min(expert, active)
        while rank > 0 and scores[expert] > scores[chosen[rank - 1]]:
            if rank < active:
                chosen[rank] = chosen[rank - 1]
            rank -= 1
        if rank < active:
            chosen[rank] = expert
    best, total = scores[chosen[0]], float32(0)
    for i in range(experts if r.softmax_over_all else active):
        total += math.exp(scores[i if r.softmax_over_all else chosen[i]] - best)
    for rank in range(active):
        weights[rank] = math.exp(scores[chosen[rank]] - best) / total


@Kernel
def route(arguments: Any, _start: int, tokens: int, _column: int) -> None:
    """One cell for all rows."""
    a = arguments[0]
    r = a.routing
    for token in range(tokens):
        first = token * r.active
        scores = at(a.scores, token * r.experts)
        _choose(r, scores, at(r.chosen, first), at(r.weights, first))
    place = r.bounds[0] = 0
    for expert in range(r.experts):
        for assignment in range(tokens * r.active):
            if r.chosen[assignment] == expert:
                x, out = at(a.x, assignment // r.active * a.size), at(a.sorted_x, place * a.size)
                for i in range(a.size):
                    out[i] = x[i]
                r.places[assignment] = place
                place += 1
        r.bounds[expert + 1] = place


class GroupedProduct(NamedTuple):
    routing: Routing
    product: Product
    shares: int


@Kernel
def grouped_linear(arguments: Any, _start: int, _stop: int, column: int) -> None:
    """All rows at once. A column is one panel of every `shares`-th expert in use."""
    a = arguments[0]
    share, panel = divmod(column, (a.product.outputs + WIDTH - 1) // WIDTH)
    in_use = 0
    for expert in range(a.routing.experts):
        start, stop = a.routing.bounds[expert], a.routing.bounds[expert + 1]
        if stop > start:
            if in_use % a.shares == share:
                multiply_panel(a.product, expert, panel, start, stop)
            in_use += 1


class Chebyshev(NamedTuple):
    routing: Routing
    gain: Floats
    eps: float
    size: int
    z: Floats
    """Premixed on the way in."""
    second_order: Floats


@Kernel
def chebyshev(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    r = a.routing
    for assignment in range(start * r.active, stop * r.active):
        offset = r.places[assignment] * a.size
        z, second_order = at(a.z, offset), at(a.second_order, offset)
        gain = at(a.gain, r.chosen[assignment] * a.size)
        scale = inverse_rms(z, a.size, a.eps)
        for i in range(a.size):
            z[i] = value = tanh(z[i] * scale * gain[i])
            second_order[i] = float32(2) * value * value - float32(1)


class Modulate(NamedTuple):
    z: Floats
    by: Floats
    per_token: int


@Kernel
def modulate(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    for i in range(start * a.per_token, stop * a.per_token):
        a.z[i] *= a.by[i]


class Combine(NamedTuple):
    routing: Routing
    x: Floats
    stride: int
    sorted_y: Floats
    size: int
    out: Floats


@Kernel
def combine(arguments: Any, start: int, stop: int, _: int) -> None:
    a = arguments[0]
    r = a.routing
    for token in range(start, stop):
        x, out = at(a.x, token * a.stride), at(a.out, token * a.size)
        for i in range(a.size):
            out[i] = x[i]
        for assignment in range(token * r.active, (token + 1) * r.active):
            y, weight = at(a.sorted_y, r.places[assignment] * a.size), r.weights[assignment]
            for i in range(a.size):
                out[i] += weight * y[i]
