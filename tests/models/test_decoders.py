"""The families with attention against `transformers`, through the engine."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lwt_engine.devices.backends import gpu_backend
from lwt_engine.engine import Engine
from lwt_engine.messages import Origin, Request, Sampling
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets
from tests.helpers.by_transformers import VARIANTS, logprobs_by, random_model
from tests.helpers.interpreter import some_gpu
from tests.helpers.support import tokens_of

PAGE_SIZE = 16
TOLERANCE = 0.005
"""Keys and values are held in float16."""
ENDLESS = Sampling(seed=0, ignore_eos=True)
TEXT = random.Random(0).choices(range(331), k=4 * PAGE_SIZE + 13)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(variant):
        model, folder = random_model(variant), tmp_path_factory.mktemp(variant)
        model.save_pretrained(folder)
        return model, folder

    return saved


def engine_of(folder, ops):
    engine = Engine(
        load_model(folder, ops), 2, 27, cache=Budgets(1 << 24, 0), pages=20, page_size=PAGE_SIZE
    )
    engine.runner.kv[:20].fill_(torch.nan)
    return engine


def errors(model, request, updates):
    """In each log-probability that the engine gave."""
    scores = [s.logprob for update in updates for s in (*update.prompt_scores, update.score) if s]
    expected = logprobs_by(model, request.prompt + tokens_of(updates))
    return np.abs(np.array(scores) - expected[-len(scores) :])


def cold_errors(model, folder, ops):
    """Of a long text and a short one, read side by side. Each reply runs into a new page."""
    prompts = TEXT, TEXT[-PAGE_SIZE + 1 :]
    requests = [Request(i, prompt, 6, ENDLESS, 0, True) for i, prompt in enumerate(prompts)]
    updates = engine_of(folder, ops).run(*requests)
    found = np.concatenate([errors(model, request, updates[request.id]) for request in requests])
    assert len(found) == sum(len(prompt) + 5 for prompt in prompts)
    return found


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_cold_text_matches_transformers(saved, variant, ops):
    assert cold_errors(*saved(variant), ops).max() < TOLERANCE


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_resumed_text_matches_transformers(saved, variant, ops):
    (model, folder), seed = saved(variant), Origin(chain.seed(""))
    engine, known = engine_of(folder, ops), 2 * PAGE_SIZE + 5
    start = TEXT[:known] + tokens_of(
        engine.run(Request(0, TEXT[:known], 4, ENDLESS, origin=seed))[0]
    )
    request = Request(1, start + TEXT[known:], 6, ENDLESS, 0, origin=seed)
    updates = engine.run(request)[1]
    assert max(update.cached or 0 for update in updates) >= known
    assert errors(model, request, updates).max() < TOLERANCE


@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "lfm2", "granite", "nemotron_h"])
def test_int8_costs_what_its_rounding_explains(saved, variant):
    """The CPU rounds inputs as finely as weights, which should add as much variance again."""
    backends = ReferenceOps(weight_format=torch.int8), CpuOps(2, torch.int8)
    of_weights, of_both = (cold_errors(*saved(variant), ops).mean() for ops in backends)
    assert 1e-3 < of_weights < 0.05
    assert of_both < 2 * of_weights


@pytest.mark.parametrize("variant", ["llama", "granite"])
def test_a_residual_stream_of_a_million(variant, ops, tmp_path):
    """What goes into the first MLP's last matrix is beyond float16 as well."""
    model = random_model(variant)
    first, seen = model.model.layers[0], []
    first.post_attention_layernorm.weight.mul_(2048)
    first.register_forward_hook(lambda _, __, x: seen.append(float(x.abs().max())))
    model.save_pretrained(tmp_path)
    request = Request(0, TEXT[:5], 2, ENDLESS, 0, True)
    updates = engine_of(tmp_path, ops).run(request)[0]
    assert errors(model, request, updates).max() < TOLERANCE
    assert seen[0] > 1e6


@pytest.mark.slow
def test_a_residual_stream_of_a_million_on_the_gpu(tmp_path):
    test_a_residual_stream_of_a_million("llama", gpu_backend(some_gpu(), "kernels").ops, tmp_path)


def test_bfloat16_loses_nothing(tmp_path):
    model = random_model("qwen3_5").bfloat16()
    model.save_pretrained(tmp_path)
    exact = type(model).from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    assert cold_errors(exact, tmp_path, CpuOps(2)).max() < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "old", "new", "unused"),
    [
        ("qwen3_5", "model.language_model.", "model.", "mtp.fc.weight"),
        ("qwen3_5_text", "model.", "model.language_model.", "model.visual.norm.weight"),
        ("nemotron_h", "backbone.", "model.", "mtp.layers.0.norm.weight"),
        (
            "llama",
            "model.embed_tokens.",
            "lm_head.",
            "model.layers.0.self_attn.rotary_emb.inv_freq",
        ),
    ],
)
def test_other_names_for_the_same_tensors(saved, tmp_path, variant, old, new, unused):
    model, folder = saved(variant)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace(old, new, 1): weight for name, weight in weights.items()}
    assert renamed.keys() != weights.keys()
    save_file(renamed | {unused: torch.zeros(3)}, tmp_path / "model.safetensors")
    assert cold_errors(model, tmp_path, ReferenceOps()).max() < TOLERANCE
