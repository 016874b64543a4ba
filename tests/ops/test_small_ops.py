"""The kernels between the products, each against its definition in plain torch."""

import math
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lwt_engine.diagnostics.calls import Rows, call_op
from lwt_engine.ops.interface import Activation, Norm, TimeSteps
from tests.helpers.op_cases import SPARE, assert_matches, noise, packed, sizes, strided

pytestmark = pytest.mark.usefixtures("poisoned_buffers")

few = settings(max_examples=15)
row_counts = st.sampled_from([1, 3, 9])
group_counts = st.sampled_from([1, 2, 9])
lengths = st.lists(st.sampled_from([1, 1, 2, 3, 5, 40]), min_size=1, max_size=4)


@few
@given(row_counts, group_counts, sizes)
def test_normalize(kernels, rows, groups, size):
    norm = Norm(noise(groups * size), 1e-5)
    assert_matches(kernels, "normalize", rows, strided(rows, groups * size), norm, size)


@pytest.mark.parametrize("function", get_args(Activation))
@pytest.mark.parametrize(("rows", "width", "spread"), [(1, 7, 1), (9, 600, 3), (2, 64, 500)])
def test_activate(kernels, function, rows, width, spread):
    assert_matches(kernels, "activate", rows, strided(rows, width, spread), function)


@pytest.mark.parametrize("function", [None, *get_args(Activation)])
@pytest.mark.parametrize(("rows", "width", "spread"), [(1, 7, 1), (9, 600, 3), (2, 64, 500)])
def test_multiply(kernels, function, rows, width, spread):
    a, b = strided(rows, width), strided(rows, width, spread, seed=1)
    residual = Rows(noise(rows + SPARE, width)) if rows > 1 else None
    assert_matches(kernels, "multiply", rows, a, b, function, residual)


@pytest.mark.parametrize("shape", [(70,), (1, 70)])
def test_multiply_by_one_row_for_all_tokens(kernels, shape):
    residual = Rows(noise(9 + SPARE, 70))
    assert_matches(kernels, "multiply", 9, strided(9, 70), noise(*shape), None, residual)


@pytest.mark.parametrize(
    ("rows", "heads", "head_dim", "pairs"),
    [
        (1, 1, 2, 1),
        (9, 3, 24, 12),
        (3, 2, 80, 5),
        (9, 9, 64, 32),
        (3, 2, 256, 32),
        (2, 1, 320, 150),
    ],
)
@pytest.mark.parametrize("last_position", [9, 262_143])
def test_rotate(kernels, rows, heads, head_dim, pairs, last_position):
    positions = torch.linspace(last_position, 0, rows + 2 * SPARE).long()
    frequencies = 1e5 ** -(torch.arange(pairs) / pairs)
    x = strided(rows, heads * head_dim)
    assert_matches(kernels, "rotate", rows, x, positions, frequencies, head_dim)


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


@pytest.mark.parametrize(("rows", "heads"), [(1, 1), (9, 48)])
def test_discretize_with_no_input_gives_the_log_gates(kernels, rows, heads):
    steps = TimeSteps(noise(heads), noise(heads, seed=1).exp(), 0, math.inf)
    assert_matches(kernels, "discretize", rows, None, strided(rows, heads, spread=8), steps)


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
@given(
    lengths,
    st.sampled_from([2, 3, 4, 6]),
    st.sampled_from([1, 65, 530]),
    st.sampled_from(["silu", None]),
)
def test_convolve(kernels, lengths, width, channels, function):
    rows, start = sum(lengths), noise(len(lengths) + 2, 2, width - 1, channels)
    inputs = strided(rows, channels), noise(width, channels), noise(channels)
    rest = start[:, 1], packed(lengths), function
    ours, theirs = assert_matches(kernels, "convolve", rows, *inputs, *rest)
    assert torch.equal(ours[-3].cpu(), theirs[-3])
