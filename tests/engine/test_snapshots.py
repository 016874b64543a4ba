"""Snapshots in the engine: they are used exactly where they are a prefix, and change no result."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lwt_engine.cache.prefixes import Prefixes
from lwt_engine.cache.snapshots import MAX_REFERRERS
from lwt_engine.engine import Engine
from lwt_engine.errors import MissingOriginError, RequestError
from lwt_engine.messages import Origin, Request, Sampling
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets
from tests.helpers.support import EOS, TINY, results, tokens_of

SEED = Origin(chain.seed("owner"))
ONE = TINY.state_bytes + 4096
strings = st.text("ab", max_size=6).map(str.encode)


@given(st.sets(strings), st.sets(strings), strings)
def test_prefix_searches(members, removed, path):
    prefixes = Prefixes()
    for member in members | removed:
        prefixes.add(member)
    for member in removed:
        prefixes.remove(member)
    members -= removed
    starts = [member for member in members if path.startswith(member)]
    assert prefixes.longest_prefix(path) == max(starts, key=len, default=None)
    shared = [n for n in range(len(path) + 1) if any(m.startswith(path[:n]) for m in members)]
    assert prefixes.nearest(path)[1] == max(shared, default=0)


@pytest.fixture
def engine(model):
    return Engine(model, 2, 8, cache=Budgets(20 * ONE, 0))


def run(engine, prompt, max_tokens=1, origin=SEED, **fields):
    sampling = Sampling(seed=0, ignore_eos=True)
    first, *rest = engine.run(Request(1, prompt, max_tokens, sampling, origin=origin, **fields))[1]
    return first.cached, tokens_of(rest)


def test_a_state_is_never_rolled_back_or_fed_a_token_twice(engine):
    prompts = [1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 9, 9], [1, 2, 8, 8], [1, 2], [1], [1, 2, 3, 4, 5]
    assert [run(engine, prompt)[0] for prompt in prompts] == [0, 3, 0, 2, 0, 0, 4]


def test_a_resent_history_resumes_after_the_reply(engine):
    _, reply = run(engine, [1, 2, 3], max_tokens=10)
    assert run(engine, [1, 2, 3, *reply, 4])[0] == 3 + 9
    assert run(engine, [1, 2, 3, *reply[:5], 4, 4])[0] == 2


def test_the_engine_reports_each_snapshot_that_it_takes(engine, model):
    request = Request(1, [1, 2, 3], 4, Sampling(seed=0, ignore_eos=True), origin=SEED, position=0)
    updates = engine.run(request)[1]
    read = [1, 2, 3, *tokens_of(updates)]
    reported = [(saved.length, saved.name) for update in updates for saved in update.saved]
    assert reported == [(n, chain.extend(SEED.name, chain.pack(read[:n]))) for n in (2, 6)]
    assert not any(update.saved for update in Engine(model, 1).run(request)[1])


def test_other_seeds_and_scored_tokens_get_no_hit(engine):
    run(engine, prompt := [1, 2, 3, 4])
    for seed in (chain.seed("other"), chain.seed("owner", "salt"), chain.seed("owner", "", "id")):
        assert run(engine, prompt, origin=Origin(seed))[0] == 0
    scoring = {"top_logprobs": 0, "score_prompt": True}
    assert run(engine, [*prompt, 5], **scoring)[0] == 0
    assert run(engine, [*prompt, 5], **scoring, unscored=4)[0] == 3


def test_an_origin_is_found_by_name_or_supplied_or_missing(engine, model):
    _, expected = run(engine, [1, 2, 3, 4, 5], 5, origin=Origin(chain.seed("cold")))
    run(engine, [1, 2, 3, 4], 0)
    name = chain.extend(SEED.name, chain.pack([1, 2, 3]))
    assert run(engine, [4, 5], 5, Origin(name, False), position=3)[1] == expected

    other, state = Engine(model, 1), engine.snapshots.read_state(name).numpy().data
    assert run(other, [4, 5], 5, Origin(name, False, state=state), position=3)[1] == expected
    with pytest.raises(MissingOriginError):
        run(other, [4, 5], 5, Origin(name, False))
    with pytest.raises(RequestError, match="size"):
        run(other, [4, 5], 5, Origin(name, False, state=state[1:]))


def test_a_waiting_request_keeps_its_origin_through_an_eviction(model):
    engine = Engine(model, 1, cache=Budgets(ONE, 0))
    _, expected = run(engine, [1, 2, 3], 5)
    run(engine, [1, 2, 3], 0)
    origin = Origin(chain.extend(SEED.name, chain.pack([1, 2])), False)
    ahead = [Request(i, [i, 5, 6], 3, origin=SEED) for i in range(2, 6)]
    updates = engine.run(*ahead, Request(1, [3], 5, Sampling(seed=0), origin=origin, position=2))
    assert tokens_of(updates[1]) == expected


def test_a_snapshot_stays_until_its_last_holder_forgets_it(engine):
    for referrer in "ab":
        run(engine, [1, 2, 3], 0, Origin(SEED.name, referrer=referrer))
    engine.snapshots.forget("a")
    assert engine.snapshots.used.memory > TINY.state_bytes
    engine.snapshots.forget("b")
    assert engine.snapshots.used == (0, 0)


def test_a_popular_snapshot_does_not_list_all_who_used_it(engine):
    for referrer in range(100):
        run(engine, [1, 2, 3], 0, Origin(SEED.name, referrer=str(referrer)))
    assert len(engine.snapshots._by_referrer) == MAX_REFERRERS + 1


def test_one_offs_cannot_push_out_a_sessions_latest_nor_sessions_all_one_offs(engine):
    def turn(referrer, prompt):
        run(engine, prompt, 0, Origin(SEED.name, referrer=referrer))
        engine.snapshots.pin(referrer, [name := chain.extend(SEED.name, chain.pack(prompt[:-1]))])
        return name

    superseded, latest = turn("a", [1, 2]), turn("a", [1, 2, 3])
    for first in range(10, 50):
        run(engine, [first, 5], 0)
    assert [engine.snapshots.get(name) is None for name in (superseded, latest)] == [True, False]
    for first in range(50, 90):
        turn(str(first), [first, 5])
    assert run(engine, [49, 5], 0)[0] == 1


def test_a_prompt_that_is_cut_short_keeps_its_progress(engine):
    engine.add(Request(1, prompt := list(range(1, 50)), 1, origin=SEED))
    for _ in range(3):
        engine.step()
    engine.abort(1)
    assert run(engine, prompt)[0] == 3 * 8


def test_what_leaves_the_gpu_moves_to_memory_and_the_least_used_goes(model):
    engine = Engine(model, 1, cache=Budgets(memory=2 * ONE, gpu=ONE))
    hits = []
    for first in (1, 2, 3, 1, 4, 1, 2):
        hits.append(run(engine, [first, 5], 0)[0])
        engine.snapshots._tiers._mover.submit(int).result()
    assert hits == [0, 0, 0, 1, 0, 1, 0]


requests = st.tuples(
    st.none() | st.integers(0, 7),
    st.lists(st.integers(1, 2), min_size=1, max_size=12),
    st.integers(0, 6),
    st.integers(0, 4),
    st.booleans(),
)


@given(st.lists(requests, max_size=10), st.sampled_from([(1, 0), (3, 0), (2, 2), (0, 1), (30, 0)]))
def test_any_traffic_gets_what_a_cold_engine_gives(any_model, traffic, sizes):
    budgets = Budgets(*(size * (any_model.config.state_bytes + 4096) for size in sizes))
    engine, sent, updates, aborted = Engine(any_model, 2, 8, 4, budgets), [], [], set()
    for parent, suffix, max_tokens, steps, abort in traffic:
        history = []
        if parent is not None and parent < len(sent):
            history = sent[parent].prompt + tokens_of(u for u in updates if u.id == parent)
        sampling = Sampling(seed=len(sent) % 2, logit_bias={EOS: 4})
        top = len(sent) % 2 or None
        sent.append(Request(len(sent), history + suffix, max_tokens, sampling, top, origin=SEED))
        engine.add(sent[-1])
        for _ in range(steps):
            updates += engine.step()
            assert all(map(int.__le__, engine.snapshots.used, budgets))
        if abort and steps < 2:
            engine.abort(sent[-1].id)
            aborted.add(sent[-1].id)
    updates += [update for rest in engine.run().values() for update in rest]

    for request in (request for request in sent if request.id not in aborted):
        ours = [u for u in updates if u.id == request.id]
        assert results(ours) == results(Engine(any_model, 1).run(request)[request.id])
    engine.snapshots.forget(SEED.referrer)
    assert (engine.snapshots.used, len(engine.scheduler.free_slots)) == ((0, 0), 2)


def test_snapshots_are_left_where_asked_and_outlast_a_loop_that_starts_after_them(model):
    engine, prompt = Engine(model, 2, 8, cache=Budgets(5 * ONE, 0)), [1, 2, 3, 4, 5]
    for step in range(10):
        cached, _ = run(engine, [*prompt, 9, 9], snapshot_at=[3, len(prompt)])
        assert cached == (len(prompt) - 2 if step else 0)
        prompt += [6, 7]
    assert run(engine, [1, 2, 3, 8, 8])[0] == 3
