"""What only the Triton kernels could get wrong."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from lwt_engine.devices.backends import gpu_backend
from lwt_engine.diagnostics.calls import Rows, call_op
from lwt_engine.ops.gpu import tiles
from lwt_engine.ops.interface import Batch, KVPages, Norm
from lwt_engine.ops.reference import ReferenceOps
from tests.helpers.interpreter import some_gpu
from tests.helpers.op_cases import SPARE, assert_matches, matrix, noise, packed, strided
from tests.ops.test_attention import Shape, assert_attends

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


@pytest.fixture(scope="module")
def gpu():
    return gpu_backend(some_gpu(), "kernels").ops


@pytest.mark.parametrize("weights", ["float16", "int8"])
@pytest.mark.parametrize("with_norm", [False, True])
def test_a_row_too_long_for_the_registers(weights, with_norm):
    ops, inputs = gpu_backend(some_gpu(), "kernels", weights).ops, 3136
    norm = Norm(noise(inputs), 1e-5) if with_norm else None
    arguments = strided(2, inputs), matrix(7, inputs), norm, Rows(noise(2 + SPARE, 7))
    actual, _ = call_op(ops, "linear", 2, *arguments)
    expected, _ = call_op(ReferenceOps(weight_format=ops.weight_format), "linear", 2, *arguments)
    assert_close(actual, expected, atol=2e-5, rtol=2e-5)


def test_more_outputs_than_an_axis_of_the_grid_holds(gpu, monkeypatch):
    monkeypatch.setattr(tiles, "_LONGEST_GRID_AXIS", 3)
    assert_matches(gpu, "linear", 1, strided(1, 576), matrix(21, 576), Norm(noise(576), 1e-5))


@settings(max_examples=12)
@given(
    st.builds(
        Shape,
        kv_heads=st.integers(1, 2),
        group=st.sampled_from([2, 3, 5, 6, 7, 17]),
        head_dim=st.sampled_from([4, 24, 64, 128]),
        page_size=st.sampled_from([64, 16, 32]),
        dtype=st.sampled_from([torch.float16, torch.float32]),
    ),
    st.lists(
        st.tuples(st.sampled_from([63, 0, 15, 64, 129]), st.sampled_from([13, 1, 2, 1])),
        min_size=2,
        max_size=3,
    ),
)
def test_attention_of_replies_beside_prompts(gpu, shape, sequences):
    assert_attends(gpu, shape, *zip(*sequences, strict=True))


def test_a_prompt_of_several_tiles_between_two_replies(gpu):
    shape = Shape(kv_heads=1, group=6, head_dim=8, page_size=64)
    assert_attends(gpu, shape, cached=[70, 50, 0, 3], lengths=[1, 33, 11, 1])


def test_a_scratch_row_past_the_end_of_its_table_stays_in_its_page(gpu):
    shape = Shape(kv_heads=1, group=2, head_dim=8)
    pages, table = shape.pages([20], [1])
    batch = Batch(torch.arange(2), torch.tensor([0]), True, torch.tensor([5000]), table)
    _, (*_, after, _) = call_op(gpu, "attention", 1, *shape.rows(1), 0.5, pages, batch)
    assert after.values[0].isfinite().sum() == shape.head_dim
    assert_close(after.values[1:].cpu(), pages.values[1:], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_page_past_the_reach_of_32_bits(gpu, rows):
    """Only the last page is touched, so on a CPU the pool takes no memory."""
    pool = torch.empty(3, 1 << 30, dtype=torch.float16, device=gpu.device)
    keys, values = pool[:, :128].view(3, 1, 8, 16), pool[:, 128:256].view(3, 1, 16, 8)
    q, k, v = (noise(rows, 8, seed=seed).to(gpu.device) for seed in range(3))
    indices = [0, rows], [0], list(range(rows))
    starts, slots, positions = (torch.tensor(x, device=gpu.device) for x in indices)
    table = torch.tensor([[2]], dtype=torch.int32, device=gpu.device)
    arguments = q, k, v, 0.5, KVPages(keys, values), Batch(starts, slots, False, positions, table)
    results = []
    gpu.prepare((lambda _: results.append(gpu.attention(*arguments)), rows))(rows)
    assert torch.equal(values[2, 0, :rows], v.half())
    assert_close(results[0], ReferenceOps(gpu.device).attention(*arguments), atol=2e-5, rtol=2e-5)


def test_the_chunked_delta_rule_keeps_its_digits_when_one_key_repeats(gpu):
    rows = 32
    key = Rows(functional.normalize(noise(1, 1, 1, 16), dim=-1).expand(rows, -1, -1, -1))
    log_gate, beta = (Rows(torch.full((rows, 1, 1, 1), value)) for value in (-1e-3, 0.99))
    inputs = key, key, Rows(noise(rows, 1, 1, 8)), log_gate
    assert_matches(
        gpu, "recurrence", rows, *inputs, 1.0, noise(2, 1, 1, 16, 8), packed([rows]), beta
    )
