"""Owners share slots and steps, and a sequence that is paused for that gives the same reply."""

from collections import Counter, defaultdict
from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from msgspec.structs import replace

from lwt_engine.diagnostics.tracing import TracingEngine
from lwt_engine.engine import Engine
from lwt_engine.messages import Origin, Request, Sampling
from lwt_engine.shared import chain
from lwt_engine.shared.grammars import Grammars, thread_of
from lwt_engine.shared.settings import Budgets
from lwt_engine.step import masks
from tests.helpers.support import EOS, TINY, tokens_of
from tests.helpers.updates import outcome

ENDLESS = Sampling(ignore_eos=True)
ROOMY = Budgets(1 << 26, 0)


def flood(engine, owner, count, prompt=(5,), first_id=0):
    for index in range(first_id, first_id + count):
        engine.add(Request(index, list(prompt), 10_000, ENDLESS, owner=owner))


def slots_held(engine):
    return Counter(sequence.request.owner for sequence in engine.scheduler.running.values())


def steps_to_first_token(engine, request):
    engine.add(request)
    return next(n for n in range(1, 100) if any(u.id == request.id for u in engine.step()))


def test_an_owner_alone_gets_every_slot_and_the_next_ones_an_equal_share(model):
    engine, held = Engine(model, 12, cache=ROOMY), []
    for place, (owner, count) in enumerate([("a", 30), ("b", 2), ("c", 30)]):
        flood(engine, owner, count, first_id=100 * place)
        engine.step()
        held.append(slots_held(engine))
    assert held == [{"a": 12}, {"a": 10, "b": 2}, {"a": 5, "b": 2, "c": 5}]
    for gone in [100, 101, *range(200, 230)]:
        engine.abort(gone)
    engine.step()
    assert (slots_held(engine), engine.snapshots.used) == ({"a": 12}, (0, 0))


@pytest.mark.parametrize("prompt", [[5], [5] * 5000], ids=["decodes", "prefills"])
@pytest.mark.parametrize(("slots", "steps"), [(1, 8), (2, 1), (300, 1)])
def test_a_flood_does_not_keep_another_owner_waiting(model, prompt, slots, steps):
    engine = Engine(model, slots, 64, cache=ROOMY, prefill_budget_while_decoding=20)
    flood(engine, "a", 400, prompt)
    engine.step()
    assert steps_to_first_token(engine, Request(-1, [7] * 20, 1, owner="b")) == steps


def test_beside_another_owner_a_floods_replies_take_turns_in_short_steps(model):
    engine = Engine(model, 41, 16)
    flood(engine, "a", 40)
    for _ in range(3):
        engine.step()
    assert len(engine.step()) == 40
    flood(engine, "b", 1, first_id=-1)
    engine.step()
    tokens = Counter(update.id for _ in range(40) for update in engine.step())
    assert tokens == {-1: 40} | dict.fromkeys(range(40), 7)


@pytest.mark.parametrize("cache", [Budgets(0, 0), ROOMY], ids=["recomputed", "kept"])
def test_owners_take_turns_at_one_slot_and_all_finish(model, cache):
    requests = [Request(i, [i] * 200, 30, Sampling(seed=i), owner=str(i)) for i in range(3)]
    engine = Engine(model, 1, 8, cache=cache)
    read, run = [], engine.runner.run
    engine.runner.run = lambda chunks, n: read.extend(c.length for c in chunks) or run(chunks, n)
    updates = engine.run(*requests)
    assert updates == Engine(model, 3).run(*requests)
    once = sum(199 + len(tokens_of(own)) for own in updates.values())
    assert (sum(read) == once) == (cache == ROOMY)


arrivals = st.fixed_dictionaries(
    {
        "owner": st.sampled_from("aaabc"),
        "prompt": st.lists(st.integers(1, 2), min_size=1, max_size=40),
        "max_tokens": st.integers(0, 30),
        "sampling": st.builds(
            Sampling,
            seed=st.integers(0, 3),
            frequency_penalty=st.sampled_from([0, 2]),
            logit_bias=st.sampled_from([{}, {EOS: 4}, {7: 6}]),
            min_tokens=st.sampled_from([0, 12]),
        ),
        "top_logprobs": st.sampled_from([None, 1]),
        "score_prompt": st.booleans(),
        "origin": st.sampled_from([None, Origin(chain.seed(""))]),
    }
)


@given(
    st.lists(st.tuples(arrivals, st.integers(0, 2), st.integers(0, 6)), min_size=3, max_size=7),
    st.integers(1, 3),
    st.sampled_from([0, 1, 2, 40]),
)
def test_pausing_changes_no_reply(any_model, traffic, slots, snapshots):
    budget = Budgets(snapshots * (any_model.config.state_bytes + 4096), 0)
    engine, updates, alone = Engine(any_model, slots, 8, 4, budget), defaultdict(list), []
    for fields, siblings, steps in traffic:
        alone.append(first := Request(len(alone), **fields))
        engine.add(first)
        for _ in range(0 if first.score_prompt else siblings):
            alone.append(sibling := replace(first, id=len(alone), origin=None))
            last = {"prompt": first.prompt[-1:], "position": len(first.prompt) - 1}
            engine.add(replace(sibling, shares_prompt_with=first.id, **last))
        for _ in range(steps):
            for update in engine.step():
                updates[update.id].append(update)
            assert engine.snapshots.used.memory <= budget.memory
    for request_id, rest in engine.run().items():
        updates[request_id] += rest
    cold = Engine(any_model, 1)
    for request in alone:
        assert outcome(updates[request.id]) == outcome(cold.run(request)[request.id])
    engine.snapshots.forget("")
    assert (engine.snapshots.used, len(engine.scheduler.free_slots)) == ((0, 0), slots)


def test_a_reply_goes_on_under_its_grammar_when_paused_or_sent_again(model, base_folder):
    engine = Engine(model, 1, grammars=Grammars(base_folder, TINY))
    grammar = LLMatcher.grammar_from_regex("[a-f]{12}[0-9]{12}")
    request = Request(1, [5], 99, Sampling(seed=0, frequency_penalty=1), grammar=grammar)
    whole = tokens_of(engine.run(request)[1])
    assert tokens_of(engine.run(request, Request(2, [5], 40, ENDLESS, owner="b"))[1]) == whole
    assert tokens_of(engine.run(replace(request, output=whole[:15]))[1]) == whole[15:]


def test_a_slow_mask_holds_up_only_its_own_sequence(model, base_folder, monkeypatch):
    engine = Engine(model, 2, grammars=Grammars(base_folder, TINY))
    grammar = LLMatcher.grammar_from_regex("[a-f]{12}[0-9]{12}")
    request = Request(1, [5], 99, Sampling(seed=0), grammar=grammar, owner="a")
    whole, may_go_on = tokens_of(engine.run(request)[1]), Event()
    monkeypatch.setattr(masks, "MAX_SECONDS_PER_STEP", 0)
    engine.add(request)
    thread_of("a").submit(may_go_on.wait, 60)
    flood(engine, "b", 1, first_id=2)
    updates = [update for _ in range(20) for update in engine.step()]
    assert Counter(update.id for update in updates) == {1: 1, 2: 20}
    may_go_on.set()
    engine.abort(2)
    assert tokens_of(engine.run()[1]) == whole[1:]


def test_every_end_token_is_allowed_just_where_a_grammar_may_end(model, base_folder):
    engine = Engine(model, 1, end_tokens=[9], grammars=Grammars(base_folder, TINY))
    grammar = LLMatcher.grammar_from_regex("[0-9]+")
    updates = engine.run(Request(1, [5], 9, Sampling(logit_bias={9: 100}), grammar=grammar))[1]
    assert (tokens_of(updates)[1:], updates[-1].finish) == ([9], "stop")


def test_a_paused_request_whose_origin_is_gone_says_so(model):
    engine, seed = Engine(model, 1, cache=ROOMY), Origin(chain.seed(""))
    (saved,) = engine.run(Request(0, [1, 2, 3], 0, origin=seed))[0][-1].saved
    origin = Origin(saved.name, False, state=engine.snapshots.read_state(saved.name).numpy().data)
    turn = Request(1, [3], 20, Sampling(seed=0, ignore_eos=True), origin=origin, position=2)
    whole, uncached = tokens_of(engine.run(turn)[1]), Engine(model, 1)
    updates = uncached.run(turn, Request(2, [5], 1, owner="b"))[1]
    assert (tokens_of(updates), updates[-1].fault) == (whole[:8], "missing origin")
    assert tokens_of(uncached.run(replace(turn, output=whole[:8]))[1]) == whole[8:]


def test_a_trace_that_is_paused_reports_each_token_once(model):
    engine = TracingEngine(Engine(model, 1, prefill_budget_while_decoding=6))
    request = Request(0, [1 + place % 7 for place in range(300)], 1, Sampling(), 0, True)
    expected = [row for u in engine.run(request)[0] for row in u.trace.forget_rates]
    engine.add(request)
    engine.add(replace(request, id=1, owner="b"))
    updates = [update for _ in range(12) for update in engine.step(others_decoding=True)]
    updates += engine.run()[0]
    assert [row for u in updates if u.id == 0 for row in u.trace.forget_rates] == expected
