"""Mamba-2 against `transformers`, and what a window means to the engine."""

import json
import random

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from lwt_engine.diagnostics import untrained
from lwt_engine.diagnostics.untrained import save_untrained
from lwt_engine.engine import Engine
from lwt_engine.errors import ModelError, RequestError
from lwt_engine.messages import Request, Sampling
from lwt_engine.models.checkpoint import fingerprint, load_model
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.configs.read import read_config
from tests.helpers.support import tokens_of

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 4}
MAMBA2_VARIANTS = {
    "tied": {"n_groups": 1, "tie_word_embeddings": True},
    "groups": {"n_groups": 2, "use_bias": True, "time_step_limit": (0.05, 0.5)},
    "short": {"n_groups": 4, "use_conv_bias": False, "conv_kernel": 2, "eos_token_id": [7, 9]},
}
MICROGPT = replace(untrained.MICROGPT, layers=2)
ENDLESS = Sampling(seed=0, ignore_eos=True)


def saved_by_transformers(folder, variant, **saving):
    torch.manual_seed(0)
    config = transformers.Mamba2Config(
        **SIZES, head_dim=8, state_size=20, chunk_size=16, **MAMBA2_VARIANTS[variant]
    )
    model = transformers.Mamba2ForCausalLM(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight + 0.3 * torch.randn_like(weight)).half())
    model.save_pretrained(folder, **saving)
    return model


def scored(folder, ops, lengths, budget=19):
    """Each request's text, and the log-probabilities of all but its first token."""
    generator, vocab = random.Random(0), read_config(folder).vocab_size
    requests = [
        Request(i, generator.choices(range(vocab), k=length), 3, ENDLESS, 0, score_prompt=True)
        for i, length in enumerate(lengths)
    ]
    updates = Engine(load_model(folder, ops), 2, budget).run(*requests)
    for request in requests:
        mine = updates[request.id]
        scores = [s.logprob for update in mine for s in (*update.prompt_scores, update.score) if s]
        yield request.prompt + tokens_of(mine), scores


def assert_matches_transformers(folder, ops, model):
    for text, logprobs in scored(folder, ops, [24, 2, 1]):
        expected = model(torch.tensor([text])).logits[0].log_softmax(1)
        assert logprobs == pytest.approx(expected[range(len(text) - 1), text[1:]], abs=1e-4)


@pytest.mark.parametrize("variant", MAMBA2_VARIANTS)
def test_mamba2_matches_transformers(any_ops, variant, tmp_path):
    assert_matches_transformers(tmp_path, any_ops, saved_by_transformers(tmp_path, variant))


def test_shards_load_and_each_is_in_the_fingerprint(tmp_path):
    model = saved_by_transformers(tmp_path, "groups", max_shard_size="10KB")
    *_, shard = shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_matches_transformers(tmp_path, ReferenceOps(), model)
    before = fingerprint(tmp_path)
    save_file({name: 2 * weight for name, weight in load_file(shard).items()}, shard)
    assert fingerprint(tmp_path) != before
    shard.unlink()
    with pytest.raises(ModelError, match=f"{shard.name} is missing"):
        load_model(tmp_path, ReferenceOps())


@pytest.mark.parametrize(
    "names",
    [
        ["backbone.embedding.weight"],
        ["lm_head.weight"],
        ["backbone.embeddings.weight", "lm_head.weight"],
    ],
)
def test_a_tied_matrix_under_any_of_its_names(names, tmp_path):
    model, path = saved_by_transformers(tmp_path, "tied"), tmp_path / "model.safetensors"
    weights = load_file(path)
    tied = weights.pop("backbone.embeddings.weight")
    save_file(weights | {name: tied.clone() for name in names}, path)
    assert_matches_transformers(tmp_path, ReferenceOps(), model)


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}', "null"])
def test_every_spelling_of_no_limit(infinity, tmp_path):
    model, path = saved_by_transformers(tmp_path, "tied"), tmp_path / "config.json"
    config = json.loads(path.read_text()) | {"time_step_limit": [0.0, "?"]}
    path.write_text(json.dumps(config).replace('"?"', infinity))
    assert_matches_transformers(tmp_path, CpuOps(2), model)


def test_microgpt_on_the_kernels_is_float32(kernels, tmp_path):
    folder = save_untrained(tmp_path, MICROGPT)
    ours, theirs = (scored(folder, ops, [16, 2, 9], 7) for ops in (kernels, ReferenceOps()))
    for (text, logprobs), (same_text, expected) in zip(ours, theirs, strict=True):
        assert text == same_text
        assert logprobs == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("tokens_per_sync", [1, 8])
@pytest.mark.parametrize("length", [1, 15, 16])
def test_a_reply_ends_with_the_window(length, tokens_per_sync, tmp_path):
    model = load_model(save_untrained(tmp_path, MICROGPT), ReferenceOps())
    request = Request(1, [3] * length, 99, ENDLESS)
    updates = Engine(model, 2, tokens_per_sync=tokens_per_sync).run(request)[1]
    assert (len(updates), updates[-1].finish) == (17 - length, "length")
    assert tokens_of(updates) == tokens_of(Engine(model, 2).run(request)[1])


@pytest.mark.parametrize(("position", "length"), [(0, 17), (16, 1), (9, 8), (-1, 1)])
def test_a_prompt_outside_the_window_never_reaches_a_kernel(position, length, tmp_path):
    engine = Engine(load_model(save_untrained(tmp_path, MICROGPT), ReferenceOps()), 1)
    with pytest.raises(RequestError, match="context is 16 tokens"):
        engine.add(Request(1, [3] * length, 1, position=position))
