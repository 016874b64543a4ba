"""The kernels of the routed experts. `experts.py` says how they fit together."""

import triton
import triton.language as tl

from lwt_engine.ops.gpu.activations import tanh
from lwt_engine.ops.gpu.indexing import tile
from lwt_engine.ops.gpu.matmul import product

_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _rank_experts(
    rows: tl.tensor,
    router: tl.tensor,
    gain: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    OVER_ALL: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK]: each expert's rank, or -1 if it is not chosen, and its share."""
    experts = tl.arange(0, BLOCK)
    scores, _ = product(rows, router, None, tl.minimum(experts, EXPERTS - 1), gain, eps, DIM, DEPTH)
    # Even from NaN, the choice must be distinct experts that exist: it becomes addresses.
    scores = tl.where(scores > _LOWEST, scores, _LOWEST)
    scores = tl.where(experts[None, :] < EXPERTS, scores, -float("inf"))
    ranks = tl.full(scores.shape, -1, tl.int32)
    for rank in tl.static_range(ACTIVE):
        best = tl.argmax(tl.where(ranks < 0, scores, -float("inf")), 1)
        ranks = tl.where(experts[None, :] == best[:, None], rank, ranks)
    shares = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    if not OVER_ALL:
        shares = tl.where(ranks >= 0, shares, 0.0)
    return ranks, shares / tl.sum(shares, 1, keep_dims=True)


@triton.jit(do_not_specialize=["capacity"])
def route(
    x: tl.tensor,
    router: tl.tensor,
    gain: tl.tensor,
    eps: float,
    shares: tl.tensor,
    queues: tl.tensor,
    lengths: tl.tensor,
    count: tl.tensor,
    capacity: int,
    DIM: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    OVER_ALL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_count = tl.load(count)
    if tl.program_id(0) * ROWS >= row_count:
        return
    rows, live = tile(0, row_count, ROWS)
    ranks, share = _rank_experts(
        x + rows * DIM, router, gain, eps, DIM, EXPERTS, ACTIVE, OVER_ALL, BLOCK, DEPTH
    )
    picked, pairs = live[:, None] & (ranks >= 0), rows[:, None] * ACTIVE + ranks
    experts = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], (ROWS, BLOCK))
    places = tl.atomic_add(lengths + experts, 1, picked, sem="relaxed")
    tl.store(queues + experts * capacity + places, pairs, picked)
    tl.store(shares + pairs, share, picked)


@triton.jit
def _queued(queues: tl.tensor, length: tl.tensor, capacity: int, ROWS: tl.constexpr) -> tl.tensor:
    places, live = tile(0, length, ROWS)
    return tl.load(queues + tl.program_id(2) * capacity + places), live


@triton.jit
def premix(
    x: tl.tensor,
    router: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    eps: float,
    chosen: tl.tensor,
    shares: tl.tensor,
    mixed: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    OVER_ALL: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    row = x + (pair // ACTIVE + tl.arange(0, ROWS)) * DIM
    ranks, share = _rank_experts(
        row, router, gain, eps, DIM, EXPERTS, ACTIVE, OVER_ALL, BLOCK, DEPTH
    )
    is_mine = ranks == pair % ACTIVE
    expert = tl.sum(tl.where(is_mine, tl.arange(0, BLOCK)[None, :], 0))
    if tl.program_id(1) == 0:
        tl.store(chosen + pair, expert)
        tl.store(shares + pair, tl.sum(tl.where(is_mine, share, 0.0)))
    columns, present = tile(1, HIDDEN, COLUMNS)
    y, _ = product(row, weight, scales, expert * HIDDEN + columns, gain, eps, DIM, DEPTH)
    tl.store(mixed + pair * HIDDEN + columns[None, :], y, present[None, :])


@triton.jit(do_not_specialize=["capacity"])
def queued_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    eps: float,
    queues: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    capacity: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    length = tl.load(lengths + expert)
    if tl.program_id(0) * ROWS >= length:
        return
    pairs, live = _queued(queues, length, capacity, ROWS)
    columns, present = tile(1, OUTPUTS, COLUMNS)
    rows, outputs = x + pairs // PAIRS_PER_ROW * INPUTS, expert * OUTPUTS + columns
    y, _ = product(rows, weight, scales, outputs, gain, eps, INPUTS, DEPTH)
    places = pairs[:, None] * OUTPUTS + columns[None, :]
    tl.store(out + places, y, live[:, None] & present[None, :])


@triton.jit(do_not_specialize=["capacity"])
def up(
    mixed: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    gains: tl.tensor,
    eps: float,
    chosen: tl.tensor,
    shares: tl.tensor,
    queues: tl.tensor,
    lengths: tl.tensor,
    lifted: tl.tensor,
    HIDDEN: tl.constexpr,
    capacity: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`share · z ⊙ up·(2z² - 1)`, where `z = tanh(norm(mixed))`."""
    if ROWS == 1:
        expert = tl.load(chosen + tl.program_id(0))
        pairs, live = tile(0, tl.num_programs(0), ROWS)
    else:
        expert = tl.program_id(2)
        length = tl.load(lengths + expert)
        if tl.program_id(0) * ROWS >= length:
            return
        pairs, live = _queued(queues, length, capacity, ROWS)
    columns, present = tile(1, HIDDEN, COLUMNS)
    outputs, gain = expert * HIDDEN + columns, gains + expert * HIDDEN
    y, scale = product(
        mixed + pairs * HIDDEN, weight, scales, outputs, gain, eps, HIDDEN, DEPTH, True
    )
    places = pairs[:, None] * HIDDEN + columns[None, :]
    z = tanh(tl.load(mixed + places) * scale * tl.load(gain + columns)[None, :])
    y *= z * tl.load(shares + pairs)[:, None]
    tl.store(lifted + places, y, live[:, None] & present[None, :])


@triton.jit
def down_and_add(
    x: tl.tensor,
    lifted: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    HIDDEN: tl.constexpr,
    ACTIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns, present = tile(1, DIM, COLUMNS)
    total = tl.load(x + row * DIM + columns[None, :])
    for rank in tl.static_range(ACTIVE):
        pair = row * ACTIVE + rank
        outputs = tl.load(chosen + pair) * DIM + columns
        inputs = lifted + (pair + tl.arange(0, ROWS)) * HIDDEN
        y, _ = product(inputs, weight, scales, outputs, None, 0.0, HIDDEN, DEPTH)
        total += y
    tl.store(out + row * DIM + columns[None, :], total, present[None, :])


@triton.jit
def add_pairs(
    x: tl.tensor,
    outputs: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Also empties the queues for the next step."""
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    channels = tl.arange(0, BLOCK)
    if row == 0:
        tl.store(lengths + channels, 0, channels < EXPERTS)
    total = tl.load(x + row * DIM + channels, channels < DIM)
    for rank in tl.static_range(ACTIVE):
        total += tl.load(outputs + (row * ACTIVE + rank) * DIM + channels, channels < DIM)
    tl.store(out + row * DIM + channels, total, channels < DIM)
