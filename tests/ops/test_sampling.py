"""The `sample` op: known distributions on every back end, and the kernel against the reference."""

import pytest
import torch
from hypothesis import strategies as st

from lwt_engine.diagnostics.calls import Rows, call_op
from lwt_engine.messages import Sampling
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.interface import CPU, NOT_FINITE
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.step.sampler import Sampler
from tests.helpers.op_cases import given_on_kernels, noise

LAST_DRAW = 1 - 2**-24
ODDS = torch.tensor([0.1, 0.4, 0.2, 0.3])


def sample(ops, logits, sampling, draws, counts=None, banned=()):
    """One slot for each draw; returns the tokens and the sampler's state."""
    rows = len(draws)
    sampler = Sampler(rows, len(logits), CPU)
    for slot in range(rows):
        sampler.reset(slot, sampling)
        for token in banned:
            sampler.allow(slot, [token], False)
    if counts is not None:
        sampler.state.counts[:] = torch.as_tensor(counts)
    inputs = logits.expand(rows, -1), torch.arange(rows).flip(0), torch.as_tensor(draws)
    tokens, (*_, state) = call_op(ops, "sample", rows, *map(Rows, inputs), sampler.state)
    return tokens, state


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-4}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_k": 2**40}, [1, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.45}, [0, 4, 2, 3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"logit_bias": {0: 1.0986, 1: -100}}, [3, 0, 2, 3]),
        # Token 1 has been drawn twice.
        ({"presence_penalty": 0.6931}, [1, 2, 2, 3]),
        ({"frequency_penalty": 0.6931}, [1, 1, 2, 3]),
        ({"repetition_penalty": 2}, [1, 1.6, 2, 3]),
    ],
)
def test_even_draws_give_the_distribution(ops, settings, weights):
    draws = (torch.arange(400) + 0.5) / 400
    tokens, _ = sample(ops, ODDS.log(), Sampling(**settings), draws, counts=[0, 2, 0, 0])
    shares = tokens.bincount(minlength=4) / 400
    assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=1 / 400)


def test_repetition_penalty_lowers_a_positive_logit_too(any_ops):
    sampling = Sampling(temperature=0, repetition_penalty=2)
    assert sample(any_ops, torch.tensor([3.0, 2.0]), sampling, [0.5], counts=[1, 0])[0] == 1


@pytest.mark.parametrize("temperature", [0, 1e-5, 2])
def test_extreme_draws_never_pick_a_masked_token(any_ops, temperature):
    banned = [*range(300), *range(310, 700)]
    sampling = Sampling(temperature=temperature, logit_bias={0: 100, 699: 100})
    tokens, _ = sample(any_ops, torch.zeros(700), sampling, [0, LAST_DRAW], banned=banned)
    assert tokens.tolist() == ([300, 309] if temperature else [300, 300])


def test_only_rows_that_draw_are_counted(any_ops):
    _, state = sample(any_ops, ODDS.log(), Sampling(temperature=0), [0.5, -1])
    assert state.counts.tolist() == [[0, 0, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_one_broken_logit_gives_no_token(any_ops, temperature, poison):
    logits, sampling = torch.zeros(300), Sampling(temperature=temperature, top_k=5, top_p=0.5)
    logits[299] = poison
    tokens, state = sample(any_ops, logits, sampling, [0, -1, LAST_DRAW])
    assert (tokens.tolist(), state.counts.any()) == ([NOT_FINITE, 0, NOT_FINITE], False)


@given_on_kernels(
    st.sampled_from([2, 255, 257, 3000, 17000]),
    st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.01, 0.3, 1, 2]),
        top_k=st.sampled_from([0, 1, 5, 200]),
        top_p=st.sampled_from([1, 0, 0.3, 0.9]),
        min_p=st.sampled_from([0, 0.05, 0.7]),
        repetition_penalty=st.sampled_from([1, 0.5, 1.15]),
        presence_penalty=st.floats(-2, 2),
        frequency_penalty=st.floats(-2, 2),
        logit_bias=st.dictionaries(st.integers(0, 1), st.floats(-100, 100)),
    ),
    st.integers(0, 2**32),
)
def test_the_kernel_draws_what_the_reference_does(kernels, vocab, sampling, seed):
    generator = torch.Generator().manual_seed(seed)
    logits, draws = 3 * torch.randn(vocab, generator=generator), torch.rand(8, generator=generator)
    counts = torch.randint(3, (vocab,), generator=generator)
    ours, our_state = sample(kernels, logits, sampling, draws, counts, banned=[1])
    expected, expected_state = sample(ReferenceOps(), logits, sampling, draws, counts, banned=[1])
    assert torch.equal(ours, expected)
    assert torch.equal(our_state.counts.cpu(), expected_state.counts)


@pytest.mark.parametrize("vocab", [248_320, 50_288])
@pytest.mark.parametrize("settings", [{"top_k": 20}, {"top_p": 0.8}, {"top_k": 700, "top_p": 0.95}])
def test_a_large_vocabulary_on_the_cpu(vocab, settings):
    logits, draws = 4 * noise(vocab), torch.linspace(0.01, 0.99, 7)
    logits[-1] = logits[0] = logits.max()
    ours, _ = sample(CpuOps(2), logits, Sampling(**settings), draws)
    assert torch.equal(ours, sample(ReferenceOps(), logits, Sampling(**settings), draws)[0])
    assert (ours[0], ours[-1]) == (0, vocab - 1)
