"""`recurrence` with `beta`, against its definition in plain torch."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from lwt_engine.diagnostics.calls import Rows, call_op
from lwt_engine.ops.cpu.backend import CpuOps
from tests.helpers.op_cases import SPARE, assert_matches, noise, packed, strided

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


def inputs(rows, grid, key_size, value_size, decay, gate_size=1):
    """q, k, v, the log gate and beta. As in Qwen3.5, a group shares unit vectors q and k."""

    def part(*shape, seed):
        columns = strided(rows, shape[0] * shape[1] * shape[2], seed=seed).values
        return columns.unflatten(1, shape)

    q, k = (part(grid[0], 1, key_size, seed=seed) for seed in (1, 2))
    log_gate, beta = part(*grid, gate_size, seed=4), part(*grid, 1, seed=5)
    q.copy_(functional.normalize(q, dim=-1))
    k.copy_(functional.normalize(k, dim=-1))
    return q, k, part(*grid, value_size, seed=3), log_gate.abs_().mul_(-decay), beta.sigmoid_()


def assert_follows_the_rule(kernels, lengths, grid, key_size, value_size, decay, gate_size=1):
    rows, start = sum(lengths), noise(len(lengths) + 2, 2, *grid, key_size, value_size)
    *first, beta = map(Rows, inputs(rows, grid, key_size, value_size, decay, gate_size))
    arguments = *first, 0.25, start[:, 1], packed(lengths), beta
    (*_, ours, _, _), (*_, theirs, _, _) = assert_matches(kernels, "recurrence", rows, *arguments)
    assert_close(ours.cpu(), theirs, atol=2e-5, rtol=2e-5)
    both_layers = ours.as_strided(start.shape, start.stride(), 0).cpu()
    assert torch.equal(both_layers[[0, -1]], start[[0, -1]])
    assert torch.equal(both_layers[:, 0], start[:, 0])


@pytest.mark.parametrize(
    ("lengths", "grid", "key_size", "value_size", "decay"),
    [
        ([1, 1, 1], (2, 2), 128, 128, 0.3),
        ([1, 1], (2, 3), 24, 72, 30),
        ([5, 1, 2], (2, 1), 128, 128, 0.001),
        ([3, 1], (1, 3), 1, 5, 0.3),
        ([35, 4], (1, 2), 24, 72, 30),
        ([70], (1, 1), 20, 8, 0.001),
    ],
)
def test_delta_rule(kernels, lengths, grid, key_size, value_size, decay):
    assert_follows_the_rule(kernels, lengths, grid, key_size, value_size, decay)


@pytest.mark.parametrize("lengths", [[1, 1], [4, 1]])
def test_a_gate_for_each_key_channel(kernels, lengths):
    assert_follows_the_rule(kernels, lengths, (1, 2), 24, 72, decay=0.3, gate_size=24)


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 128), (300, 70), (7, 200)])
@pytest.mark.parametrize("decay", [0, 0.01, 30])
def test_long_and_many_sequences(key_size, value_size, decay):
    assert_follows_the_rule(CpuOps(2), [200, *[1, 3] * 5], (1, 2), key_size, value_size, decay)


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 128), (24, 72)])
def test_results_do_not_depend_on_how_a_text_is_cut_into_steps(key_size, value_size):
    ops, tensors = CpuOps(2), inputs(23, (2, 2), key_size, value_size, decay=0.1)

    def read(*lengths):
        states, results, start = noise(2, 2, 2, key_size, value_size), [], 0
        for rows in lengths:
            *first, beta = (Rows(x[start : start + rows + SPARE]) for x in tensors)
            arguments = *first, 0.25, states, packed([rows]), beta
            y, (*_, states, _, _) = call_op(ops, "recurrence", rows, *arguments)
            results.append(y)
            start += rows
        return torch.cat(results), states

    assert_close(read(1, 1, 2, 5, 1, 13), read(23), atol=0, rtol=0)


def test_keys_too_long_for_the_cpu_are_refused():
    with pytest.raises(ValueError, match="up to 512 channels"):
        assert_follows_the_rule(CpuOps(2), [1], (1, 1), 513, 4, decay=1)
