"""The kernels between the products, each against its definition in plain torch."""

import math
from itertools import accumulate
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lwt_engine.diagnostics.calls import Rows, call_op
from lwt_engine.ops.interface import Activation, Batch, Norm, TimeSteps
from tests.helpers.op_cases import SPARE, assert_matches, noise, sizes

pytestmark = pytest.mark.usefixtures("poisoned_buffers")

few = settings(max_examples=15)
row_counts = st.sampled_from([1, 3, 9])
group_counts = st.sampled_from([1, 2, 9])
lengths = st.lists(st.sampled_from([1, 1, 2, 3, 5, 40]), min_size=1, max_size=4)


def strided(rows, width, spread=1, seed=0):
    return Rows(spread * noise(rows + SPARE, width + 5, seed=seed)[:, 2 : 2 + width])


def packed(lengths, positions=None):
    """The last sequence is empty, and slot 0 is its."""
    starts = torch.tensor([0, *accumulate(lengths), sum(lengths)])
    return Batch(starts, torch.arange(len(lengths), -1, -1), max(lengths) == 1, positions)


@few
@given(row_counts, group_counts, sizes)
def test_normalize(kernels, rows, groups, size):
    norm = Norm(noise(groups * size), 1e-5)
    assert_matches(kernels, "normalize", rows, strided(rows, groups * size), norm, size)


@pytest.mark.parametrize("function", get_args(Activation))
@pytest.mark.parametrize(("rows", "width", "spread"), [(1, 7, 1), (9, 600, 3), (2, 64, 500)])
def test_activate(kernels, function, rows, width, spread):
    assert_matches(kernels, "activate", rows, strided(rows, width, spread), function)


@few
@given(row_counts, group_counts, sizes, st.booleans())
def test_add_up(kernels, rows, parts, size, with_residual):
    residual = Rows(noise(rows + SPARE, size)) if with_residual else None
    assert_matches(kernels, "add_up", rows, strided(rows, parts * size), parts, residual)


@few
@given(row_counts, group_counts, sizes, st.sampled_from([(0, math.inf), (0.1, 2.0)]))
def test_discretize(kernels, rows, heads, size, limits):
    steps = TimeSteps(noise(heads), noise(heads, seed=1).exp(), *limits)
    inputs = strided(rows, heads * size), strided(rows, heads, spread=8, seed=1)
    assert_matches(kernels, "discretize", rows, *inputs, steps)


def test_a_short_time_step_keeps_its_digits(kernels):
    step, steps = torch.linspace(-30, 0, 16)[None], TimeSteps(torch.zeros(16), torch.ones(16), 0, 9)
    result, _ = call_op(kernels, "discretize", 1, Rows(torch.ones(1, 16)), Rows(step), steps)
    assert_close(result[:, :16], step.double().exp().log1p().float(), atol=0, rtol=1e-5)


@few
@given(row_counts, group_counts, sizes)
def test_gate(kernels, rows, heads, size):
    y, x = Rows(noise(rows + SPARE, heads * size)), strided(rows, heads * size)
    assert_matches(kernels, "gate", rows, y, x, noise(heads), strided(rows, heads * size, 4, 1))


@few
@given(lengths, st.sampled_from([2, 4, 6]), st.sampled_from([1, 65, 530]))
def test_convolve(kernels, lengths, width, channels):
    rows, start = sum(lengths), noise(len(lengths) + 2, 2, width - 1, channels)
    inputs = strided(rows, channels), noise(width, channels), noise(channels)
    ours, theirs = assert_matches(kernels, "convolve", rows, *inputs, start[:, 1], packed(lengths))
    assert torch.equal(ours[-2].cpu(), theirs[-2])


@few
@given(lengths, st.sampled_from([0, 3]), st.sampled_from([1, 4]), st.sampled_from([1, 4, 9]))
def test_attend(kernels, lengths, before, heads, size):
    rows, window = sum(lengths), before + max(lengths)
    positions = torch.cat([before + torch.arange(length) for length in lengths])
    start = noise(len(lengths) + 2, 2, 2, window, heads, size)
    start[:, :, :, before:] = torch.nan
    q_k_v, batch = Rows(2 * noise(rows + SPARE, 3 * heads * size)), packed(lengths, positions)
    ours, theirs = assert_matches(kernels, "attend", rows, q_k_v, start[:, 1], batch)
    assert_close(ours[-2].cpu(), theirs[-2], atol=0, rtol=0, equal_nan=True)
