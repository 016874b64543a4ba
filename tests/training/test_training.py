import json
import random
import shutil
from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from lwt_engine.engine import Engine
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_server.catalog.catalog import Catalog
from tests.helpers.support import INSTRUCT, TINY
from training import data, evaluate, train
from training.objective import losses


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield
    torch.set_flush_denormal(False)


def test_packed_examples_score_as_they_do_alone_in_the_engine(base_folder):
    rng = random.Random(0)
    examples = [
        data.Example(rng.choices(range(TINY.vocab_size), k=length), prompt_length)
        for length, prompt_length in [(5, 1), (90, 40), (2, 1), (30, 29)]
    ]
    (batch,) = data.pack(examples, 200)
    weights = {name: w.float() for name, w in load_file(base_folder / "model.safetensors").items()}
    engine = Engine(load_model(base_folder, CpuOps(2)), slots=4)
    expected = evaluate.response_losses(engine, examples)
    assert losses(TINY, weights, batch)[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_the_recipe_writes_a_model_that_has_learnt_its_data(tmp_path, monkeypatch):
    rows = [data.Row("Which sound does a cat make?", "Meow."), data.Row("And a dog?", "Woof!")]
    lines = [json.dumps({"instruction": row.instruction, "output": row.output}) for row in rows]
    (tmp_path / "rows.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    monkeypatch.setattr(train, "nano_config", lambda _: replace(INSTRUCT, layers=1, experts=2))
    folder = tmp_path / "model"
    sources = [f"{tmp_path / 'rows.jsonl'}=2"]
    train.main(sources, folder, steps=150, batch_tokens=128, vocab_size=330, bfloat16=False)

    vocabulary = Catalog([str(folder)], tmp_path).find(None).vocabulary
    prompts = [vocabulary.encode(row.prompt, special_tokens=False) for row in rows]
    examples = [data.Example(prompt, len(prompt)) for prompt in prompts]
    replies = evaluate.replies(Engine(load_model(folder, CpuOps(2)), slots=2), examples)
    assert list(map(vocabulary.spell, replies)) == [b"Meow.<|endoftext|>", b"Woof!<|endoftext|>"]


def test_a_run_that_fails_leaves_an_earlier_model_whole(base_folder, tmp_path, monkeypatch):
    folder, rows = shutil.copytree(base_folder, tmp_path / "model"), tmp_path / "rows.jsonl"
    rows.write_text('{"instruction": "And a dog?", "output": "Woof!"}')
    monkeypatch.setattr(train, "fit", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        train.main([str(rows)], folder)
    for path in base_folder.iterdir():
        assert (folder / path.name).read_bytes() == path.read_bytes()


def test_a_bad_line_is_named(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"instruction": "a", "output": "b"}\n{"instruction": "a"}\n')
    with pytest.raises(SystemExit, match=r"line 2: .*`output`"):
        data.read_rows(path)


@pytest.mark.parametrize(("source", "cause"), [("none", "Cannot read"), ("none=x", "not a number")])
def test_a_bad_source_is_named(tmp_path, source, cause):
    with pytest.raises(SystemExit, match=cause):
        train.main([str(tmp_path / source)], tmp_path / "model")
