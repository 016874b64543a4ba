from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from lwt_engine.devices.backends import cpu_backend
from lwt_engine.devices.sizing import start_engine
from lwt_engine.engine import Engine
from lwt_engine.errors import ModelError, RequestError
from lwt_engine.messages import Origin, Request, Sampling
from lwt_engine.models.checkpoint import load_model
from lwt_engine.process import worker
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets
from tests.helpers.oracle import oracle_logprobs
from tests.helpers.support import EOS, TINY, results, tokens_of
from tests.helpers.updates import outcome

SLOTS, BUDGET = 3, 8


@pytest.fixture
def engine(model):
    return Engine(model, SLOTS, BUDGET)


def test_greedy_decoding_follows_the_oracle(ops, base_folder):
    engine, prompt = Engine(load_model(base_folder, ops), SLOTS, BUDGET), list(range(5, 25))
    request = Request(1, prompt, 12, Sampling(temperature=0, ignore_eos=True), top_logprobs=2)
    updates = engine.run(request)[1]
    expected = oracle_logprobs(base_folder, prompt + tokens_of(updates))[len(prompt) - 1 : -1]
    assert tokens_of(updates) == expected.argmax(1).tolist()
    assert [u.score.logprob for u in updates] == pytest.approx(expected.max(1), abs=1e-4)
    assert [u.score.top_tokens for u in updates] == (-expected).argsort(1)[:, :2].tolist()


arrivals = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(0, TINY.vocab_size - 1), min_size=1, max_size=30),
        "max_tokens": st.integers(0, 10),
        "sampling": st.builds(
            Sampling,
            seed=st.integers(0, 3),
            top_k=st.sampled_from([0, 3]),
            frequency_penalty=st.sampled_from([0, 2]),
            logit_bias=st.sampled_from([{}, {EOS: 5}, {7: 6}]),
            min_tokens=st.sampled_from([0, 4]),
        ),
        "top_logprobs": st.sampled_from([None, 0, 2]),
        "score_prompt": st.booleans(),
    }
)


@pytest.mark.parametrize("tokens_per_sync", [1, 8])
@given(st.lists(st.tuples(arrivals, st.integers(0, 4), st.none() | st.integers(0, 7)), max_size=8))
def test_a_request_gets_what_it_would_alone_whoever_joins_or_leaves(
    any_model, tokens_per_sync, traffic
):
    engine = Engine(any_model, SLOTS, BUDGET, tokens_per_sync)
    updates, aborted, requests = defaultdict(list), set(), []
    for fields, steps, leaver in traffic:
        requests.append(Request(len(requests), **fields))
        engine.add(requests[-1])
        for _ in range(steps):
            for update in engine.step():
                updates[update.id].append(update)
        if leaver is not None and leaver < len(requests):
            engine.abort(leaver)
            aborted.add(leaver)
    for request_id, rest in engine.run().items():
        updates[request_id] += rest
    assert sorted(engine.scheduler.free_slots) == list(range(SLOTS))

    for request in requests:
        if request.id not in aborted:
            alone = Engine(any_model, 1).run(request)[request.id]
            assert outcome(updates[request.id]) == outcome(alone)


@given(st.integers(0, 1000), st.integers(1, SLOTS))
def test_a_reply_that_ends_between_two_syncs_leaves_its_slot_as_it_was(any_model, seed, replies):
    samplings = [Sampling(logit_bias={EOS: 4.5}, seed=seed + i) for i in range(replies)]
    requests = [Request(i, [5], 12, sampling) for i, sampling in enumerate(samplings)]
    ahead, stepwise = Engine(any_model, SLOTS, BUDGET, 12), Engine(any_model, SLOTS, BUDGET)
    assert ahead.run(*requests) == stepwise.run(*requests)
    assert torch.equal(ahead.runner.states[:replies], stepwise.runner.states[:replies])
    counts = (engine.runner.sampler.state.counts[:replies] for engine in (ahead, stepwise))
    assert torch.equal(*counts)


def test_a_prompt_is_scored_in_pieces(model, base_folder):
    prompt = [token % TINY.vocab_size for token in range(600)]
    (update,) = Engine(model, 1, 600).run(Request(1, prompt, 0, Sampling(), 0, True))[1]
    expected = oracle_logprobs(base_folder, prompt)[range(599), prompt[1:]]
    assert [score.logprob for score in update.prompt_scores] == pytest.approx(expected, abs=1e-4)


def test_a_pool_larger_than_the_machine_is_refused(base_folder):
    with pytest.raises(ModelError, match="exceeds this machine's memory"):
        start_engine(base_folder, cpu_backend(2), pool_bytes=10**18, slots=10**10)


def test_a_long_prompt_holds_up_neither_decodes_nor_short_prompts(engine):
    endless = Sampling(ignore_eos=True)
    engine.add(Request(1, [5], 100, endless))
    engine.step()
    engine.add(Request(2, [6] * 20 * BUDGET, 1))
    engine.add(Request(3, [7, 8], 100, endless))
    speakers = [sorted(update.id for update in engine.step()) for _ in range(10)]
    assert speakers == [[1]] + [[1, 3]] * 9


def test_waiting_requests_start_in_order(engine):
    requests = [Request(i, [5], 2, Sampling(ignore_eos=True)) for i in range(10)]
    assert list(engine.run(*requests)) == list(range(10))


@pytest.mark.parametrize(
    ("settings", "eos_at", "finish"),
    [
        ({}, [True], "stop"),
        ({"min_tokens": 3}, [False, False, False, True], "stop"),
        ({"min_tokens": 5}, [False] * 5, "length"),
        ({"ignore_eos": True}, [True] * 5, "length"),
    ],
)
def test_eos(engine, settings, eos_at, finish):
    updates = engine.run(Request(1, [5], 5, Sampling(logit_bias={EOS: 100}, **settings)))[1]
    assert [token == EOS for token in tokens_of(updates)] == eos_at
    assert [update.finish for update in updates] == [None] * (len(eos_at) - 1) + [finish]


def test_penalties_count_generated_tokens_and_not_the_prompt(engine):
    sampling = Sampling(temperature=0, repetition_penalty=100, logit_bias={7: 90, 8: 60, 9: 30})
    updates = engine.run(Request(1, [7] * 3 * BUDGET, 3, sampling))[1]
    assert tokens_of(updates) == [7, 8, 9]


def test_requests_without_a_seed_differ(engine):
    updates = engine.run(*(Request(i, [5], 20, Sampling(ignore_eos=True)) for i in (1, 2)))
    assert tokens_of(updates[1]) != tokens_of(updates[2])


@pytest.mark.parametrize(
    "bad",
    [
        Request(1, [], 1),
        Request(1, [-1], 1),
        Request(1, [TINY.vocab_size], 1),
        Request(1, [5], 1, Sampling(logit_bias={TINY.vocab_size: 1})),
    ],
)
def test_what_would_leave_a_kernels_bounds_is_refused(engine, bad):
    with pytest.raises(RequestError):
        engine.add(bad)
    assert not engine.has_work


@given(st.integers(1, 20), st.integers(0, 3), st.sets(st.integers(1, 5), max_size=2), st.booleans())
def test_followers_get_their_own_replies_from_one_reading(
    any_model, length, max_tokens, leavers, cache
):
    prompt, origin = list(range(1, 1 + length)), Origin(chain.seed("")) if cache else None
    alone = [Request(i, prompt, max_tokens, Sampling(seed=i), 0) for i in range(6)]
    engine = Engine(any_model, SLOTS, BUDGET, cache=Budgets(cache << 24, 0))
    engine.add(replace(alone[0], origin=origin))
    for request in alone[1:]:
        engine.add(replace(request, prompt=prompt[-1:], shares_prompt_with=0))
    for leaver in leavers:
        engine.abort(leaver)
    read, run = [], engine.runner.run
    engine.runner.run = lambda chunks, steps: (
        read.extend(c.length for c in chunks) or run(chunks, steps)
    )
    updates = engine.run()
    assert updates.keys() == set(range(6)) - leavers
    for index, own in updates.items():
        assert results(own) == Engine(any_model, 1).run(alone[index])[index]
    assert sum(read) == length - 1 + sum(len(tokens_of(own)) for own in updates.values())
    assert (engine.waiting, len(engine.scheduler.free_slots)) == (0, SLOTS)


def test_steps_are_short_only_while_a_reply_runs(model):
    engine, read = Engine(model, 3, 64, prefill_budget_while_decoding=6), []
    engine.add(Request(2, [3], 4, Sampling(ignore_eos=True)))
    engine.add(Request(1, [2] * 200, 1))
    while engine.has_work:
        engine.step()
        read.append(long.num_computed if (long := engine.scheduler.running.get(1)) else 200)
    assert read == [63, 69, 75, 81, 145, 200]
    engine.add(Request(1, [2] * 200, 1))
    engine.step(others_decoding=True)
    assert engine.scheduler.running[1].num_computed == 6


@pytest.mark.parametrize("tokens_per_sync", [1, 8])
@pytest.mark.parametrize(("min_tokens", "reply"), [(0, [5, 6]), (3, [5, 7, 8, 6])])
def test_every_end_token_ends_a_reply_and_waits_for_min_tokens(
    model, tokens_per_sync, min_tokens, reply
):
    engines = [Engine(model, 1, tokens_per_sync=n, end_tokens=[6]) for n in (tokens_per_sync, 1)]
    bias = {5: 100, 6: 90, 7: 80, 8: 70}
    sampling = Sampling(0, repetition_penalty=100, logit_bias=bias, min_tokens=min_tokens)
    for engine in engines:
        updates = engine.run(Request(1, [1], 9, sampling))[1]
        assert (tokens_of(updates), updates[-1].finish) == (reply, "stop")
    assert torch.equal(*(engine.runner.states[0] for engine in engines))


def test_a_replys_first_and_last_tokens_never_wait_for_a_frame_to_fill(model, monkeypatch):
    monkeypatch.setattr(worker, "_FRAME_SECONDS", 1e9)
    engine, frames = Engine(model, 2), []
    for length in (5, 9):
        engine.add(Request(length, [1, 2], length, Sampling(ignore_eos=True)))
    while engine.has_work:
        frames.append(worker._step([engine], [], lambda: True))
    assert frames == [[2], [2] * 4, [1] * 4]
