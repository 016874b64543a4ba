"""Each kernel against its definition in plain torch."""

import os
import platform
import subprocess
import sys
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lwt_engine.diagnostics.calls import Rows, Weight, call_op
from lwt_engine.ops import quantization
from lwt_engine.ops.cpu import matmul, panels
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.interface import Batch, Experts, Norm
from lwt_engine.ops.reference import ReferenceOps
from tests.helpers.op_cases import (
    SPARE,
    assert_matches,
    given_on_kernels,
    matrix,
    noise,
    row_counts,
    sizes,
)
from training.chunked import chunked_recurrence

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


@given(row_counts, sizes, sizes, st.booleans(), st.booleans())
def test_linear(kernels, rows, inputs, outputs, with_norm, with_residual):
    x = Rows(noise(rows + SPARE, inputs + 5)[:, :inputs])
    norm = Norm(noise(inputs), 1e-5) if with_norm else None
    residual = Rows(noise(rows + SPARE, outputs)) if with_residual else None
    assert_matches(kernels, "linear", rows, x, matrix(outputs, inputs), norm, residual)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int8])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 4100), (66, 4100), (140, 9001)])
def test_slicing_deep_inputs_changes_no_bit(monkeypatch, dtype, rows, inputs):
    x, weight = Rows(noise(rows, inputs)), Weight(matrix(70, inputs).values, dtype)
    call = "linear", rows, x, weight, None, Rows(noise(rows, 70))
    sliced, _ = call_op(CpuOps(2), *call)
    monkeypatch.setattr(matmul, "slice_size", lambda weight: weight.size)
    assert torch.equal(sliced, call_op(CpuOps(2), *call)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize("shape", [(200, 70), (3, 130, 65)])
def test_packing_in_pieces_changes_no_bit(monkeypatch, dtype, shape):
    weight = noise(*shape).bfloat16()
    whole = CpuOps(2).pack(weight, dtype)
    for module in panels, quantization:
        monkeypatch.setattr(module, "ELEMENTS_AT_ONCE", 1000)
    assert torch.equal(CpuOps(2).pack(weight, dtype).data, whole.data)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
def test_inputs_outside_float16s_range_keep_their_digits(kernels, rows, size):
    x, weight = noise(rows, 70), matrix(20, 70)
    y, _ = call_op(kernels, "linear", rows, Rows(size * x), weight)
    assert_close(y, size * x @ weight.values.float().T, atol=2e-5 * size, rtol=2e-5)


@pytest.mark.parametrize("rows", [1, 9])
def test_float32_weights_are_not_rounded(kernels, rows):
    weight = Weight(noise(70, 33), torch.float32)
    assert_matches(kernels, "linear", rows, Rows(noise(rows, 33)), weight, Norm(noise(33), 1e-5))
    assert_matches(kernels, "embed", rows, Rows(torch.arange(rows) * 7), weight)


def test_every_finite_float16_is_widened_exactly(kernels):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    table = halves[halves.isfinite()].view(-1, 512)
    rows, _ = call_op(kernels, "embed", len(table), Rows(torch.arange(len(table))), Weight(table))
    assert torch.equal(rows, table.float())


@given_on_kernels(row_counts, sizes, sizes)
def test_embed_and_take_rows(kernels, rows, vocab, size):
    indices, table = Rows((noise(rows + SPARE).abs() * 1000).long() % vocab), noise(vocab, size)
    assert_matches(kernels, "take_rows", rows, table, indices)
    assert_matches(kernels, "embed", rows, indices, Weight(table.half()))


@given_on_kernels(row_counts, sizes, st.sampled_from([1, 200]))
def test_log_gates(kernels, rows, gates, spread):
    x, identity = Rows(spread * noise(rows + SPARE, gates + 2)), Weight(torch.eye(gates + 2).half())
    assert_matches(kernels, "linear", rows, x, identity, None, None, noise(gates))


def some_experts(dim, hidden, count, active, softmax_over_all=False):
    return Experts(
        router=matrix(count, dim),
        premix=matrix(count, hidden, dim),
        premix_norm=Norm(noise(count, hidden), 1e-5),
        up=matrix(count, hidden, hidden, seed=2),
        down=matrix(count, dim, hidden, seed=3),
        active=min(active, count),
        softmax_over_all=softmax_over_all,
    )


@given_on_kernels(
    row_counts, sizes, st.sampled_from([7, 64, 80]), st.integers(1, 8), st.integers(1, 3)
)
def test_experts(kernels, rows, dim, hidden, count, active):
    x, experts = (
        Rows(noise(rows + SPARE, dim)),
        some_experts(dim, hidden, count, active, rows % 2 == 0),
    )
    assert_matches(kernels, "experts", rows, x, experts, Norm(noise(dim), 1e-5))


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_broken_row_leaves_the_others_their_experts(kernels, rows, poison):
    x, rest = noise(rows, 16), (some_experts(16, 7, 5, 2), Norm(noise(16), 1e-5))
    expected, _ = call_op(ReferenceOps(), "experts", rows, Rows(x), *rest)
    x[1] = poison
    actual, _ = call_op(kernels, "experts", rows, Rows(x), *rest)
    assert_close(actual[::2], expected[::2], atol=2e-5, rtol=2e-5)


@st.composite
def recurrences(draw, lengths):
    """Lengths, then q, k, v and the log gate with any sharing, then a pool that is not zero."""
    lengths = draw(lengths)
    rows, grid = sum(lengths) + SPARE, (2, 3)
    key_size = draw(st.sampled_from([1, 24, 64]))
    value_size = draw(st.sampled_from([5, 16, 32, 64, 72, 110]))

    def shared(size):
        axes = [draw(st.sampled_from([1, n])) for n in grid]
        return torch.randn(rows, *axes, size, generator=generator)

    generator = torch.Generator().manual_seed(rows)
    q, k, v = shared(key_size), shared(key_size) / key_size, shared(value_size)
    decay = draw(st.sampled_from([0.01, 0.3, 30]))
    log_gate = -decay * shared(draw(st.sampled_from([1, key_size]))).abs()
    return lengths, (q, k, v, log_gate), noise(len(lengths) + 2, 2, *grid, key_size, value_size)


@given_on_kernels(
    recurrences(st.lists(st.sampled_from([1, 1, 2, 4, 5, 33]), min_size=1, max_size=5))
)
def test_recurrence(kernels, case):
    lengths, inputs, start = case
    rows = sum(lengths)
    slots = [*range(len(lengths), 0, -1), 0]
    starts = torch.tensor([0, *accumulate(lengths), rows])
    batch = Batch(starts, torch.tensor(slots), is_decode=max(lengths) == 1)
    arguments = *map(Rows, inputs), 0.25, start[:, 1], batch
    (*_, ours, _), (*_, theirs, _) = assert_matches(kernels, "recurrence", rows, *arguments)
    assert_close(ours.cpu(), theirs, atol=2e-5, rtol=2e-5)
    both_layers = ours.as_strided(start.shape, start.stride(), 0).cpu()
    assert torch.equal(both_layers[[0, -1]], start[[0, -1]])
    assert torch.equal(both_layers[:, 0], start[:, 0])


@pytest.mark.parametrize("lengths", [[500], [63], [5, 1] * 10], ids=["500", "63", "20 sequences"])
@pytest.mark.parametrize("decay", [0.01, 30])
def test_long_and_many_sequences(kernels, lengths, decay):
    rows, states = sum(lengths), noise(len(lengths), 1, 1, 20, 8)
    inputs = noise(rows, 1, 1, 20), noise(rows, 1, 1, 20, seed=1) / 20, noise(rows, 1, 1, 8)
    inputs += (-decay * noise(rows, 1, 1, 1).abs(),)
    batch = Batch(torch.tensor([0, *accumulate(lengths)]), torch.arange(len(lengths)))
    ours, theirs = assert_matches(kernels, "recurrence", rows, *map(Rows, inputs), 1, states, batch)
    assert_close(ours[-2].cpu(), theirs[-2], atol=2e-5, rtol=2e-5)


@given(recurrences(st.sampled_from([[1], [63], [64], [500]])))
def test_chunked_form_of_the_recurrence(case):
    (rows,), inputs, states = case
    # Its sums of log gates are float32, which bounds the error by their size.
    tolerance = 2e-5 + 64 * -inputs[3].mean().item() * torch.finfo().eps * 10
    inputs, states = [x[:rows] for x in inputs], states[:, 0]
    y, state = chunked_recurrence(*inputs, states[0].clone())
    batch = Batch(torch.tensor([0, rows]), torch.tensor([0]))
    expected = ReferenceOps().recurrence(*inputs, 1, states, batch)
    assert_close(y, expected, atol=tolerance, rtol=tolerance)
    assert_close(state, states[0], atol=tolerance, rtol=tolerance)


def test_a_decaying_state_never_turns_subnormal():
    rows, states = 95, torch.ones(1, 1, 1, 4, 70)
    zeros, log_gate = torch.zeros(rows + SPARE, 1, 1, 70), -torch.ones(rows + SPARE, 1, 1, 1)
    batch = Batch(torch.tensor([0, rows]), torch.tensor([0]))
    inputs = map(Rows, (zeros[..., :4], zeros[..., :4], zeros, log_gate))
    _, (*_, states, _) = call_op(CpuOps(2), "recurrence", rows, *inputs, 1, states, batch)
    assert torch.finfo().tiny < states.min() <= states.max() < 1e-20


def test_a_program_refuses_more_rows_than_its_buffers_hold(kernels):
    with pytest.raises(ValueError, match="do not fit"):
        call_op(kernels, "take_rows", 5, noise(4, 8), Rows(torch.arange(4)))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 instruction sets")
@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="this is the inner run")
def test_narrow_vectors_on_the_oldest_x86():
    """No AVX, FMA or float16 instructions, as in a virtual machine's default processor."""
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    files = [
        __file__.replace("test_ops", name)
        for name in (
            "test_ops",
            "test_small_ops",
            "test_int8",
            "test_sampling",
            "test_attention",
            "test_delta_rule",
        )
    ]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "not chunked and not gpu"]
    result = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
