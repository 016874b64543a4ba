import json
import random
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from benchmarks.untrained import write_untrained
from lwt_engine.engine import Engine
from lwt_engine.errors import ModelError
from lwt_engine.messages import Request
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.reference import ReferenceOps
from lwt_server.catalog.catalog import Catalog
from tests.helpers.oracle import oracle_logprobs
from tests.helpers.support import TINY

SHAPES = [
    TINY,
    replace(TINY, dim=33, heads=3, head_dim=10, banks=1, experts=1, active_experts=1),
    replace(TINY, dim=128, layers=3, heads=1, head_dim=80, banks=3, active_experts=3),
]


@pytest.mark.parametrize("config", SHAPES)
@pytest.mark.parametrize("prefill_budget", [1, 37, 256])
def test_logprobs_match_float64(ops, config, prefill_budget, tmp_path):
    folder = write_untrained(tmp_path, config)
    prompt = random.Random(0).choices(range(config.vocab_size), k=100)
    engine = Engine(load_model(folder, ops), slots=2, prefill_budget=prefill_budget)
    updates = engine.run(Request(1, prompt, 0, top_logprobs=0, score_prompt=True))[1]
    logprobs = [score.logprob for update in updates for score in update.prompt_scores]
    expected = oracle_logprobs(folder, prompt)[range(99), prompt[1:]]
    assert logprobs == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def folder(base_folder, tmp_path):
    return shutil.copytree(base_folder, tmp_path / "model")


def load(folder):
    Catalog([str(folder)], folder)
    return load_model(folder, ReferenceOps())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format"),
        ({"model_type": "gpt2"}, "model_type"),
        ({"dim": 0}, "dim"),
        ({"dim": 64}, r"has shape \[330, 72\], but config.json implies \[330, 64\]"),
        ({"layers": 3}, "lacks the tensor layers.2"),
        ({"layers": 1}, "holds layers.1"),
        ({"active_experts": 9}, "active_experts exceeds"),
        ({"eos_token_id": 330}, "below vocab_size"),
        ({"vocab_size": 300}, "more tokens than"),
        ({"gate_sign": -1}, "unknown field `gate_sign`"),
    ],
)
def test_a_wrong_config_is_named(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ModelError, match=name):
        load(folder)
    path.unlink()
    with pytest.raises(ModelError, match=name):
        load(folder)


@pytest.mark.parametrize("value", [torch.nan, -1e6])
def test_weights_that_float16_cannot_hold_are_refused(folder, value):
    weights = {name: w.float() for name, w in load_file(folder / "model.safetensors").items()}
    weights["layers.1.up"][2, 3, 4] = value
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"layers\.1\.up"):
        load(folder)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_are_refused(folder, dtype):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"embed": weights["embed"].to(dtype)}, folder / "model.safetensors")
    with pytest.raises(ModelError, match="not a float of 16 bits or more"):
        load(folder)


def test_files_saved_on_windows_load(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert load(folder).config == TINY
