"""Inputs for the ops, and their comparison with plain torch."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lwt_engine.diagnostics.calls import Rows, Weight, call_op
from lwt_engine.ops.arena import Arena
from lwt_engine.ops.interface import Batch
from lwt_engine.ops.reference import ReferenceOps

sizes = st.sampled_from([1, 7, 16, 63, 64, 65, 130])
row_counts = st.integers(1, 14) | st.sampled_from([63, 67, 140])
SPARE = 3


@pytest.fixture(scope="module")
def poisoned_buffers():
    """A kernel that reads what nothing wrote gives NaN."""
    empty = Arena.empty

    def poisoned(self, *shape, dtype=torch.float32):
        buffer = empty(self, *shape, dtype=dtype)
        return buffer.fill_(torch.nan) if dtype.is_floating_point else buffer

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Arena, "empty", poisoned)
        yield


def given_on_kernels(*strategies):
    """`given`, for a test that Triton's interpreter is slow on: a quick run gives it fewer."""
    runs = [("cpu", 60), ("gpu", 8), pytest.param("gpu", 60, marks=pytest.mark.slow)]

    def decorate(check):
        @pytest.mark.parametrize(("kernels", "examples"), runs, indirect=["kernels"])
        def test(kernels, examples):
            settings(max_examples=examples)(given(*strategies)(check))(kernels)

        return test

    return decorate


def assert_matches(kernels, name, rows, *arguments):
    """Returns each back end's copies of the arguments."""
    actual, ours = call_op(kernels, name, rows, *arguments)
    expected, theirs = call_op(ReferenceOps(), name, rows, *arguments)
    assert_close(actual, expected, atol=2e-5, rtol=2e-5)
    return ours, theirs


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash((seed, *shape)) % 2**32))


def matrix(*shape, seed=1):
    return Weight((noise(*shape, seed=seed) / shape[-1] ** 0.5).half())


def strided(rows, width, spread=1, seed=0):
    return Rows((spread * noise(rows + SPARE, width + 5, seed=seed))[:, 2 : 2 + width])


def packed(lengths, positions=None, page_table=None):
    """Slots count down. The last sequence is empty, and slot 0 is its."""
    starts = torch.tensor([0, *accumulate(lengths), sum(lengths)])
    slots = torch.arange(len(lengths), -1, -1)
    return Batch(starts, slots, max(lengths) == 1, positions, page_table)
