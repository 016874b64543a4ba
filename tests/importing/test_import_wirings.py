"""Every wiring that an import can choose runs on every back end."""

import random
from itertools import product

import pytest
from msgspec.structs import replace

from lwt_engine.diagnostics.untrained import save_untrained
from lwt_engine.engine import Engine
from lwt_engine.messages import Request
from lwt_engine.models.checkpoint import load_model
from tests.helpers.oracle import oracle_logprobs
from tests.helpers.support import MICRO, TINY

KEYS = "merge", "head_norm", "gate", "qk_map", "router_softmax"
MERGES_AND_NORMS = [
    pair
    for pair in product(["concat", "sum", "bare_sum"], ["none", "each_bank", "after_sum"])
    if pair != ("concat", "after_sum")
]
# Each other choice touches one op, so it is enough that each meets each of its neighbours.
OTHERS = [
    (gate, qk_map, router)
    for gate, routers in [("head", ["chosen", "all"] * 2), ("channel", ["all", "chosen"] * 2)]
    for qk_map, router in zip(["none", "silu", "elu+1", "l2"], routers, strict=True)
]


def check(folder, config, wiring, ops, length):
    save_untrained(folder, replace(config, **dict(zip(KEYS, wiring, strict=True))))
    prompt = random.Random(0).choices(range(config.vocab_size), k=length)
    # The last token is read in a step of its own.
    engine = Engine(load_model(folder, ops), slots=1, prefill_budget=length - 2)
    updates = engine.run(Request(1, prompt, 0, top_logprobs=0, score_prompt=True))[1]
    logprobs = [score.logprob for update in updates for score in update.prompt_scores]
    expected = oracle_logprobs(folder, prompt)[range(length - 1), prompt[1:]]
    assert logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("pair", "others"), list(zip(MERGES_AND_NORMS, OTHERS, strict=True)))
def test_each_wiring_matches_float64(ops, pair, others, tmp_path):
    check(tmp_path, replace(TINY, dim=128), (*pair, *others), ops, length=40)


@pytest.mark.parametrize(
    "wiring",
    [
        ("concat", "each_bank", "channel", "silu", "all"),
        ("sum", "after_sum", "head", "elu+1", "chosen"),
        ("bare_sum", "none", "channel", "l2", "all"),
    ],
)
def test_the_kernels_of_each_option_match_float64(kernels, wiring, tmp_path):
    check(tmp_path, replace(MICRO, dim=32, heads=2, experts=3), wiring, kernels, length=5)
