"""Paged attention against its definition in plain torch."""

from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lwt_engine.diagnostics.calls import Rows, call_op
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.interface import Batch, KVPages
from lwt_engine.ops.reference import ReferenceOps
from tests.helpers.op_cases import SPARE, assert_matches, noise, packed, strided

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


@dataclass(frozen=True)
class Shape:
    kv_heads: int
    group: int
    head_dim: int
    page_size: int = 16
    dtype: torch.dtype = torch.float16

    def rows(self, count, spread=1):
        """q, k and v."""
        width = self.kv_heads * self.head_dim
        q = strided(count, self.group * width, spread, seed=1)
        return q, strided(count, width, seed=2), strided(count, width, seed=3)

    def pages(self, cached, lengths):
        """The middle layer of a shuffled pool, and its table, for `packed(lengths)`.

        Each sequence has `cached` tokens there. All other places hold NaN, as does page 0, which
        the table names past a sequence's end.
        """
        needed = [-(-(a + b) // self.page_size) for a, b in zip(cached, lengths, strict=True)]
        sizes = sum(needed) + 1, 3, 2, self.kv_heads, self.page_size, self.head_dim
        pool = torch.full(sizes, torch.nan, dtype=self.dtype)
        keys = pool[:, 1, 0].view(-1, self.kv_heads, self.head_dim, self.page_size)
        pages = KVPages(keys, pool[:, 1, 1])
        table = torch.zeros(len(lengths) + 1, max(needed) + 1, dtype=torch.int32)
        shuffled = (noise(sum(needed)).argsort() + 1).split(needed)
        for slot, own, count in zip(range(len(lengths), 0, -1), shuffled, cached, strict=True):
            table[slot, : len(own)], context = own, torch.arange(count)
            for seed, stored in enumerate([pages.keys.mT, pages.values]):
                old = noise(count, self.kv_heads, self.head_dim, seed=seed).to(self.dtype)
                stored[own[context // self.page_size], :, context % self.page_size] = old
        return pages, table


def step(cached, lengths, table):
    spans = [torch.arange(a, a + b) for a, b in zip(cached, lengths, strict=True)]
    return packed(lengths, torch.cat([*spans, torch.zeros(SPARE, dtype=torch.int64)]), table)


def whole_pool(view):
    return view.new_empty(0).set_(view.untyped_storage()).cpu()


def assert_attends(kernels, shape, cached, lengths, spread=1):
    rows, (pages, table) = sum(lengths), shape.pages(cached, lengths)
    arguments = *shape.rows(rows, spread), shape.head_dim**-0.5, pages, step(cached, lengths, table)
    (*_, ours, _), (*_, theirs, _) = assert_matches(kernels, "attention", rows, *arguments)
    for actual, expected in (ours.keys, theirs.keys), (ours.values, theirs.values):
        assert_close(whole_pool(actual), whole_pool(expected), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(kv_heads=4, group=1, head_dim=4, dtype=torch.float32),
        Shape(kv_heads=2, group=3, head_dim=24),
        Shape(kv_heads=1, group=8, head_dim=80, page_size=64),
        Shape(kv_heads=1, group=4, head_dim=256, page_size=64),
    ],
    ids=lambda shape: f"{shape.group}x{shape.head_dim}",
)
@pytest.mark.parametrize(
    ("cached", "lengths"),
    [([0, 63, 64, 130], [1, 1, 1, 1]), ([0, 59, 70], [19, 7, 1])],
    ids=["decode", "prefill"],
)
def test_attention(kernels, shape, cached, lengths):
    assert_attends(kernels, shape, cached, lengths)


@pytest.mark.parametrize("lengths", [[1], [3]], ids=["decode", "prefill"])
def test_a_long_context(kernels, lengths):
    assert_attends(kernels, Shape(kv_heads=1, group=2, head_dim=16, page_size=64), [1100], lengths)


@pytest.mark.parametrize("lengths", [[1], [5]], ids=["decode", "prefill"])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_far_from_zero(kernels, lengths, sign):
    """Whole numbers, so that the scores are exact."""
    shape, rows = Shape(kv_heads=1, group=2, head_dim=8), lengths[0]
    pages, table = shape.pages([40], lengths)
    pages.keys.copy_(pages.keys.round() + 100)
    _, k, v = shape.rows(rows)
    q, k = Rows(torch.full((rows + SPARE, 16), 2.0 * sign)), Rows(k.values.round() + 100)
    assert_matches(kernels, "attention", rows, q, k, v, 1.0, pages, step([40], lengths, table))


@pytest.mark.parametrize("lengths", [[1], [3]], ids=["decode", "prefill"])
def test_keys_and_values_saturate_in_float16(kernels, lengths):
    shape, rows = Shape(kv_heads=1, group=1, head_dim=8), lengths[0]
    pages, table = shape.pages([0], lengths)
    extremes = torch.tensor([1e9, 65520, 65519, 1e-7, -1e9, -65520, -3e-8, 1 + 2**-11])
    q, k_and_v = Rows(torch.zeros(rows, 8)), Rows(extremes.repeat(rows, 1))
    arguments = q, k_and_v, k_and_v, 1.0, pages, step([0], lengths, table)
    (*_, ours, _), (*_, theirs, _) = assert_matches(kernels, "attention", rows, *arguments)
    assert_close(ours.keys.cpu(), theirs.keys, atol=0, rtol=0, equal_nan=True)
    assert_close(ours.values.cpu(), theirs.values, atol=0, rtol=0, equal_nan=True)


def test_rows_of_the_scratch_slot_touch_only_its_page(kernels):
    """Several rows may share that slot, at any position. Its table names only one page."""
    shape = Shape(kv_heads=2, group=2, head_dim=8)
    pages, table = shape.pages([50], [1])
    arguments = *shape.rows(3), 0.5, pages
    starts, slots, positions = torch.arange(4), torch.tensor([1, 0, 0]), torch.tensor([50, 37, 5])
    batch = Batch(starts, slots, True, positions, table)
    actual, (*_, ours, _) = call_op(kernels, "attention", 3, *arguments, batch)
    expected, (*_, theirs, _) = call_op(ReferenceOps(), "attention", 3, *arguments, batch)
    assert_close(actual[0], expected[0], atol=2e-5, rtol=2e-5)
    assert_close(ours.keys[1:].cpu(), theirs.keys[1:], atol=0, rtol=0, equal_nan=True)
    assert_close(ours.values[1:].cpu(), theirs.values[1:], atol=0, rtol=0, equal_nan=True)


shapes = st.builds(
    Shape,
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 9),
    head_dim=st.sampled_from([1, 4, 24, 64, 80, 128, 256]),
    page_size=st.sampled_from([16, 32, 64, 128]),
    dtype=st.sampled_from([torch.float16, torch.float32]),
)
cached_counts = st.sampled_from([0, 1, 15, 16, 63, 64, 200, 511, 512, 1030, 4090])
sequences = st.tuples(cached_counts, st.sampled_from([1, 1, 2, 7, 33, 70]))


@given(shapes, st.lists(sequences, min_size=1, max_size=4), st.sampled_from([1, 4]))
def test_any_shape_on_the_cpu(shape, sequences, spread):
    assert_attends(CpuOps(2), shape, *zip(*sequences, strict=True), spread)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(kv_heads=2, group=4, head_dim=256, page_size=64),
        Shape(kv_heads=1, group=50, head_dim=24, page_size=1024),
    ],
    ids=["as in Qwen3.5", "large pages and groups"],
)
def test_deep_contexts_on_the_cpu(shape):
    """Past 4,096 tokens, a split has more than one span to sum."""
    assert_attends(CpuOps(2), shape, [4090, 8700, 9000], [20, 13, 1], spread=4)


def test_a_scratch_row_may_run_past_the_tables_end():
    shape = Shape(kv_heads=1, group=2, head_dim=8)
    pages, table = shape.pages([20], [1])
    batch = Batch(torch.arange(2), torch.tensor([0]), True, torch.tensor([60]), table)
    _, (*_, after, _) = call_op(CpuOps(2), "attention", 1, *shape.rows(1), 0.5, pages, batch)
    assert_close(after.values[1:], pages.values[1:], atol=0, rtol=0, equal_nan=True)


@settings(max_examples=25)
@example(Shape(kv_heads=2, group=4, head_dim=64, page_size=64), 4090, [1, 7, 1, 33])
@example(Shape(kv_heads=1, group=3, head_dim=80), 505, [2, 7, 1, 1])
@given(shapes, cached_counts, st.lists(st.sampled_from([1, 1, 2, 7, 33]), min_size=2, max_size=4))
def test_results_do_not_depend_on_the_steps_or_the_batch(shape, cached, lengths):
    ops, rows = CpuOps(2), sum(lengths)
    pages, table = shape.pages([cached, 9], [rows, 5])
    q_k_v = shape.rows(rows + 5)
    batch = step([cached, 9], [rows, 5], table)
    together, _ = call_op(ops, "attention", rows + 5, *q_k_v, 0.3, pages, batch)
    start = 0
    for length in lengths:
        alone = replace(step([cached + start], [length], table), slots=torch.tensor([2, 0]))
        own = (Rows(x.values[start : start + length]) for x in q_k_v)
        y, (*_, pages, _) = call_op(ops, "attention", length, *own, 0.3, pages, alone)
        assert torch.equal(y, together[start : start + length])
        start += length


def test_the_cpu_rounds_to_float16_as_torch_does():
    """Every finite float16, and the floats at and around the midpoints between them."""
    halves = torch.arange(0x7C00).to(torch.int16).view(torch.float16).float()
    middles = (halves[:-1] + halves[1:]) / 2
    sizes = torch.cat(
        [halves, middles, middles.nextafter(halves[1:]), middles.nextafter(halves[:-1])]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])[None]
    pages, table = Shape(kv_heads=1, group=1, head_dim=x.shape[1]).pages([0], [1])
    pages.values.zero_()
    arguments = Rows(x), Rows(x), Rows(x), 1.0, pages, step([0], [1], table)
    _, (*_, pages, _) = call_op(CpuOps(2), "attention", 1, *arguments)
    assert_close(pages.values[1, :, 0], x.half(), atol=0, rtol=0, equal_nan=True)
