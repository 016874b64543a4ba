"""The memory trace, against the oracle."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from benchmarks.launch import LWT
from benchmarks.untrained import write_untrained
from lwt_engine.diagnostics.tracing import TracingEngine
from lwt_engine.engine import Engine
from lwt_engine.messages import Request
from lwt_engine.models.checkpoint import load_model
from tests.helpers.by_transformers import random_model
from tests.helpers.families import write_tiny
from tests.helpers.oracle import oracle_logprobs, oracle_trace
from tests.helpers.sessions import checked, create, log_of, refusal
from tests.helpers.support import MICRO, TINY, complete, text_of
from tests.models.test_families import saved_by_transformers


def trace(client, prompt, **fields):
    return checked(client.post("/v1/trace", json={"prompt": prompt} | fields))


def column(report, name):
    return [token[name] for token in report["tokens"]]


def assert_half_lives(report, gates):
    for actual, mean in (
        (column(report, "half_lives"), gates),
        (report["layer_half_lives"], gates.mean(0)),
        (report["half_lives"], gates.mean((0, 1))),
    ):
        assert np.array(actual) == pytest.approx(np.log(0.5) / np.log(mean), rel=1e-4, abs=1e-4)


def test_every_back_end_shows_its_gates_and_experts(any_ops, tmp_path):
    config = replace(MICRO, layers=2, gate="channel", router_softmax="all")
    folder, tokens = write_untrained(tmp_path / "model", config), [3, 14, 15, 92, 65]
    engine = TracingEngine(Engine(load_model(folder, any_ops), slots=1))
    (update,) = engine.run(Request(0, tokens, 1))[0]
    gates, experts, weights = oracle_trace(folder, tokens)
    assert 1 - np.array(update.trace.forget_rates) == pytest.approx(gates, abs=1e-4)
    assert update.trace.experts == experts.tolist()
    assert np.array(update.trace.expert_weights) == pytest.approx(weights, abs=1e-4)


def mamba_reading(model, tokens):
    """Gates by token, layer and head, and log-probabilities, from `transformers`."""
    gates, projected, model = [], [], model.double()
    mixers = [layer.mixer for layer in model.backbone.layers]
    for mixer in mixers:
        mixer.in_proj.register_forward_hook(lambda _, __, output: projected.append(output[0]))
    logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    for mixer, rows in zip(mixers, projected, strict=True):
        steps = torch.nn.functional.softplus(rows[:, -mixer.num_heads :] + mixer.dt_bias)
        gates.append((-mixer.A_log.exp() * steps.clamp(*mixer.time_step_limit)).exp())
    logprobs = logits.log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    return torch.stack(gates, 1).numpy(), logprobs.tolist()


@pytest.mark.parametrize("variant", ["tied", "groups"])
def test_each_head_of_mamba2_is_a_bank(any_ops, variant, tmp_path):
    tokens = [3, 14, 15, 9, 26]
    gates, _ = mamba_reading(saved_by_transformers(tmp_path, variant), tokens)
    engine = TracingEngine(Engine(load_model(tmp_path, any_ops), slots=1))
    (update,) = engine.run(Request(0, tokens, 1))[0]
    assert 1 - np.array(update.trace.forget_rates) == pytest.approx(gates, abs=1e-4)


def test_a_hybrid_shows_the_gates_of_the_layers_that_have_them(ops, tmp_path):
    """Over several steps and pages, none of which may show another's gates."""
    model, steps = random_model("qwen3_5_text"), []
    model.save_pretrained(tmp_path)
    tokens = np.random.default_rng(0).integers(256, size=150).tolist()
    mixers = [model.model.layers[layer].linear_attn for layer in (0, 2)]
    for mixer in mixers:
        mixer.in_proj_a.register_forward_hook(lambda _, __, output: steps.append(output[0]))
    model(torch.tensor([tokens]), use_cache=False)
    gates = [
        (-mixer.A_log.exp() * torch.nn.functional.softplus(step + mixer.dt_bias)).exp()
        for mixer, step in zip(mixers, steps, strict=True)
    ]
    engine = TracingEngine(Engine(load_model(tmp_path, ops), slots=1))
    updates = engine.run(Request(0, tokens, 1, top_logprobs=0, score_prompt=True))[0]
    forget_rates = np.concatenate([update.trace.forget_rates for update in updates])
    assert engine.config.gated_layers == [0, 2]
    assert 1 - forget_rates == pytest.approx(torch.stack(gates, 1).numpy(), abs=1e-3)


def test_the_route_matches_transformers_for_mamba2(families, family_folder):
    tokens = np.random.default_rng(0).integers(256, size=150).tolist()
    folder = family_folder / "untemplated"
    fields = json.loads((folder / "config.json").read_text()) | {"time_step_limit": (0.0, np.inf)}
    config = transformers.Mamba2Config(**fields)
    model = transformers.Mamba2ForCausalLM.from_pretrained(folder, config=config)
    gates, logprobs = mamba_reading(model.requires_grad_(False), tokens)
    report = trace(families, tokens, model="untemplated")
    assert column(report, "logprob") == pytest.approx([None, *logprobs], abs=1e-4)
    assert_half_lives(report, gates)


@pytest.mark.parametrize("length", [1, 2, 300])
def test_the_route_matches_the_oracle(client, base_folder, length):
    tokens = np.random.default_rng(length).integers(TINY.vocab_size, size=length).tolist()
    report, (gates, experts, _) = trace(client, tokens), oracle_trace(base_folder, tokens)
    logprobs = oracle_logprobs(base_folder, tokens)[range(length - 1), tokens[1:]]
    assert column(report, "id") == tokens
    assert column(report, "logprob") == pytest.approx([None, *logprobs], abs=1e-4)
    assert column(report, "experts") == experts.tolist()
    assert_half_lives(report, gates)
    uses = [[(layer == e).sum() for e in range(TINY.experts)] for layer in experts.swapaxes(0, 1)]
    assert (report["expert_use"], report["lacks"]) == (uses, [])


@settings(max_examples=20)
@given(st.text(min_size=1))
def test_the_tokens_spell_the_text(client, text):
    assert "".join(column(trace(client, text), "text")) == text


def test_traces_and_replies_leave_each_other_alone(client):
    fields = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "seed": 1}
    calls = [lambda: text_of(client, **fields), lambda: trace(client, "abc" * 99)]
    alone = [call() for call in calls]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda call: call(), calls * 3)) == alone * 3


def test_what_cannot_be_traced_is_refused(client):
    for body in (
        {},
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [TINY.vocab_size]},
        {"prompt": ["a"]},
    ):
        response = client.post("/v1/trace", json=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
    too_long = client.post("/v1/trace", json={"prompt": [1] * 8193})
    assert refusal(too_long) == (400, "context_length_exceeded")


def test_other_families_show_what_they_have(families):
    names = trace(families, "ann")
    assert (column(names, "text"), names["half_lives"]) == (["<|bos|>", *"ann"], [])
    assert column(names, "half_lives") == column(names, "experts") == [[]] * 4
    assert (names["lacks"], names["gated_layers"]) == (["gates", "experts"], [])
    mamba = trace(families, "ab ab", model="untemplated")
    assert np.shape(column(mamba, "half_lives"))[1:] == np.shape(mamba["layer_half_lives"])
    assert (min(mamba["half_lives"]) > 0, mamba["expert_use"]) == (True, [])
    assert (mamba["lacks"], mamba["gated_layers"]) == (["experts"], [0])


@pytest.mark.parametrize("model", ["microgpt", "untemplated"])
def test_a_sessions_text_is_traced_as_the_session_read_it(families, model):
    session = create(families, model=model)
    complete(families, session=session, prompt="ab", max_tokens=0)
    text = checked(families.get(f"/v1/sessions/{session}/text"))["text"]
    assert column(trace(families, text, model=model), "id") == log_of(families, session)


def test_inspect_prints_the_half_lives_that_the_gates_were_given(tmp_path):
    folder = write_untrained(tmp_path / "fixed", replace(MICRO, banks=4))
    weights = load_file(folder / "model.safetensors")
    weights["layers.0.gate"].zero_()
    weights["layers.0.gate_bias"] = torch.logit(0.5 ** (1 / torch.tensor([3, 6, 11, 28])))
    save_file(weights, folder / "model.safetensors")
    command = [LWT, "inspect", folder, "--text", "Any text.", "--device", "cpu"]
    *_, overall = subprocess.check_output(command, text=True).strip().splitlines()
    assert overall.split() == ["All", "3.0", "6.0", "11.0", "28.0"]


@pytest.mark.slow
def test_inspect_numbers_a_hybrids_layers_and_says_what_it_lacks(tmp_path):
    folder = write_tiny(tmp_path / "hybrid", "qwen3_5")
    command = [LWT, "inspect", folder, "--text", "Any text. " * 20, "--device", "cpu"]
    lines = subprocess.check_output(command, text=True).strip().splitlines()
    assert "This model has no experts." in lines
    assert [line.split()[0] for line in lines[-3:]] == ["0", "2", "All"]
