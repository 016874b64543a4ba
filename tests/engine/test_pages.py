"""Pages of keys and values: shared where they can be, never lost, and never another's."""

import math
from collections import Counter, defaultdict
from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from lwt_engine.engine import Engine
from lwt_engine.errors import RequestError
from lwt_engine.messages import Origin, Request, Sampling
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets
from tests.helpers.support import EOS, tokens_of
from tests.helpers.updates import outcome

PAGE = 16
ROOMY = Budgets(1 << 26, 0)
SEED = Origin(chain.seed(""))
ENDLESS = Sampling(seed=0, ignore_eos=True)


@pytest.fixture(params=["qwen3_5", "llama"], scope="module")
def paged(request, tiny_models):
    """With a state beside its pages, and without."""
    return tiny_models[request.param]


def engine_of(model, pages, slots=4, cache=ROOMY, **options):
    engine = Engine(model, slots, 24, cache=cache, pages=pages, page_size=PAGE, **options)
    engine.runner.kv[:pages].fill_(torch.nan)
    return engine


def text(length, first=1):
    return [first, *(1 + place % 7 for place in range(length - 1))]


def in_use(engine):
    return engine.pages.num_pages - engine.pages.num_free


def test_choices_and_snapshots_share_the_pages_of_their_prompt(paged):
    engine, prompt = engine_of(paged, 40), text(5 * PAGE + 3)
    engine.add(first := Request(0, prompt, 5, ENDLESS, origin=SEED))
    for sibling in 1, 2, 3:
        last = {"prompt": prompt[-1:], "position": len(prompt) - 1, "origin": None}
        engine.add(replace(first, id=sibling, shares_prompt_with=0, **last))
    while len(engine.scheduler.running) < 4:
        engine.step()
    assert in_use(engine) == 5 + 4
    engine.run()
    engine.run(Request(4, [*prompt, 9, 9], 1, origin=SEED))
    assert in_use(engine) == 5 + 2
    engine.snapshots.forget("")
    assert in_use(engine) == 0


def test_pages_follow_the_tokens_held_and_not_the_limit(paged):
    engine = engine_of(paged, 30)
    engine.add(Request(0, [1], 400, ENDLESS))
    assert [(engine.step(), in_use(engine))[1] for _ in range(40)] == [1] * 16 + [2] * 16 + [3] * 8


def test_a_model_with_no_state_resumes_from_any_prefix(tiny_models):
    engine, prompt = engine_of(tiny_models["llama"], 30), text(70)
    engine.run(Request(0, prompt, 1, origin=SEED))
    request = Request(1, [*prompt[:37], 20, 21], 8, ENDLESS, 0, origin=SEED)
    updates = engine.run(request)[1]
    assert updates[0].cached == 37
    assert outcome(updates) == outcome(engine_of(tiny_models["llama"], 30).run(request)[1])


def test_a_sequence_is_as_long_as_the_pages_allow_and_no_longer(paged):
    engine = engine_of(paged, 5)
    assert len(tokens_of(engine.run(Request(0, text(60), 99, ENDLESS))[0])) == 5
    with pytest.raises(RequestError, match="context is 64 tokens"):
        engine.add(Request(0, text(65), 1))


def test_an_owner_takes_pages_from_one_who_holds_more(paged):
    engine = engine_of(paged, 30, slots=8)
    for index in range(8):
        engine.add(Request(index, text(4 * PAGE, first=10 + index), 400, ENDLESS, owner="a"))
    for _ in range(20):
        engine.step()
    engine.add(Request(8, text(6 * PAGE), 1, owner="b"))
    engine.step()
    assert Counter(s.request.owner for s in engine.scheduler.running.values())["b"] == 1


def steps_to_first_token(engine, request, clients):
    """Each of the others' `clients` sends its next request as soon as its last has ended."""
    live, ids = {}, count(1)
    for step in range(1000):
        for place, (owner, max_tokens) in enumerate(clients):
            if place not in live.values() and step >= 7 * place:
                live[new := next(ids)] = place
                engine.add(Request(new, text(8), max_tokens, ENDLESS, owner=owner))
        if step == 30:
            engine.add(request)
        for update in engine.step():
            if update.id == request.id and update.token is not None:
                return step - 30
            if update.finish:
                del live[update.id]
    return math.inf


@pytest.mark.parametrize("owners", ["bbbbbb", "bcdefg"])
@pytest.mark.parametrize(("pages", "max_tokens"), [(33, 20), (36, 100), (44, 100)])
def test_a_long_prompt_is_read_however_busy_the_other_owners_stay(paged, owners, pages, max_tokens):
    engine = engine_of(paged, pages, slots=8, prefill_budget_while_decoding=1)
    clients = [(owner, max_tokens) for owner in owners]
    assert steps_to_first_token(engine, Request(0, text(480), 1, owner="a"), clients) < 400


def test_an_owners_blocked_prompt_does_not_hold_up_one_who_has_less(paged):
    engine = engine_of(paged, 40, slots=8)
    engine.add(Request(1, text(300), 170, ENDLESS, owner="a"))
    engine.add(Request(2, text(8), 200, ENDLESS, owner="b"))
    for _ in range(30):
        engine.step()
    engine.add(Request(3, text(320, first=9), 1, owner="a"))
    engine.add(Request(4, text(4), 1, owner="b"))
    assert {update.id for update in engine.step()} == {1, 2, 4}


def test_a_snapshot_moves_to_another_engine_without_a_trace_of_other_sequences(paged):
    used, fresh, prompt = engine_of(paged, 9), engine_of(paged, 9), text(2 * PAGE + 6)
    used.run(Request(0, text(100, first=50), 1))
    copies = []
    for engine in used, fresh:
        (saved,) = engine.run(Request(0, prompt, 0, origin=SEED))[0][-1].saved
        copies.append([engine.snapshots.read_pages(saved.name, first, 2) for first in (0, 2)])
    assert all(map(torch.equal, *copies))

    state, other = used.snapshots.read_state(saved.name).numpy().data, engine_of(paged, 9)
    origin = Origin(saved.name, False, state=state)
    turn = Request(1, [prompt[-1], 8], 20, ENDLESS, 0, origin=origin, position=saved.length)
    assert other.run(turn)[1][-1].wants_pages
    assert [other.fill(1, pages.numpy().data) for pages in copies[0]] == [[], []]
    assert outcome(other.run()[1]) == outcome(fresh.run(turn)[1])


arrivals = st.tuples(
    st.sampled_from("aab"),
    st.none() | st.integers(0, 6),
    st.integers(1, 50),
    st.integers(0, 50),
    st.integers(0, 2),
    st.integers(0, 12),
    st.booleans(),
)


@given(
    st.lists(arrivals, min_size=2, max_size=7),
    st.integers(6, 14),
    st.sampled_from([Budgets(0, 0), ROOMY]),
    st.sampled_from([1, 8]),
)
def test_any_traffic_in_too_few_pages_gets_what_a_cold_engine_gives(
    paged, traffic, pages, cache, tokens_per_sync
):
    engine = engine_of(paged, pages, 3, cache, tokens_per_sync=tokens_per_sync)
    sent, updates, aborted = [], defaultdict(list), set()
    for owner, parent, length, max_tokens, siblings, steps, abort in traffic:
        history = []
        if parent is not None and parent < len(sent):
            history = sent[parent].prompt + tokens_of(updates[parent])
        prompt = (history + text(length))[: engine.max_context]
        sampling = Sampling(seed=len(sent), logit_bias={EOS: 2})
        sent.append(
            first := Request(len(sent), prompt, max_tokens, sampling, origin=SEED, owner=owner)
        )
        engine.add(first)
        for _ in range(siblings):
            sent.append(sibling := replace(first, id=len(sent), origin=None))
            last = {"prompt": prompt[-1:], "position": len(prompt) - 1}
            engine.add(replace(sibling, shares_prompt_with=first.id, **last))
        for _ in range(steps):
            for update in engine.step():
                updates[update.id].append(update)
        for gone in range(first.id, len(sent)) if abort and steps < 3 else ():
            engine.abort(gone)
            aborted.add(gone)
    for request_id, rest in engine.run().items():
        updates[request_id] += rest

    cold = Engine(paged, 1, pages=pages, page_size=PAGE)
    for request in (request for request in sent if request.id not in aborted):
        assert outcome(updates[request.id]) == outcome(cold.run(request)[request.id])
    assert engine.pages.num_available == pages
    engine.snapshots.forget("")
    assert engine.pages.num_free == pages


def test_spare_rows_are_never_drawn_but_count_in_log_probabilities(model):
    request = Request(0, [5], 3, Sampling(0, logit_bias={329: 100, 7: 50}), top_logprobs=0)
    masked = Engine(model, 1, num_token_ids=320).run(request)[0]
    unbiased = replace(request, sampling=Sampling(0, logit_bias={7: 50}))
    assert masked == Engine(model, 1).run(unbiased)[0]
    assert tokens_of(masked) == [7, 7, 7]
