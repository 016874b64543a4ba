"""Loading weights: their size, their range, their fingerprint, and progress."""

import os
import sys

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from lwt_engine.diagnostics.untrained import save_untrained
from lwt_engine.errors import ModelError
from lwt_engine.models import digests
from lwt_engine.models.checkpoint import fingerprint, load_model, weight_bytes
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared import progress
from tests.helpers.families import TINY_CONFIGS


@pytest.fixture
def llama(tmp_path):
    return save_untrained(tmp_path / "llama", replace(TINY_CONFIGS["llama"], dim=64, mlp_dim=128))


def rewrite(folder, name, value):
    weights = {name: w.bfloat16() for name, w in load_file(folder / "model.safetensors").items()}
    weights[name].view(-1)[0] = value
    save_file(weights, folder / "model.safetensors")


def test_the_weights_size_is_known_before_loading(llama):
    matrices = 2 * 330 * 64 + 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64)
    vectors = 5 * 64 * 4
    assert weight_bytes(llama, torch.float16) == 2 * matrices + vectors
    assert weight_bytes(llama, torch.int8) == matrices + 2 * matrices // 64 + vectors


def test_only_matrices_are_held_to_the_range_of_float16(llama):
    rewrite(llama, "model.norm.weight", 2**20)
    assert load_model(llama, ReferenceOps()).final_norm.gain[0] == 2**20
    rewrite(llama, "lm_head.weight", 2**20)
    with pytest.raises(ModelError, match=r"lm_head\.weight .* beyond float16"):
        load_model(llama, ReferenceOps())
    rewrite(llama, "lm_head.weight", 0)
    rewrite(llama, "model.norm.weight", torch.inf)
    with pytest.raises(ModelError, match=r"model\.norm\.weight .* beyond float32"):
        load_model(llama, ReferenceOps())


def test_a_loaded_model_does_not_change_with_its_file(llama):
    path = llama / "model.safetensors"
    save_file({name: weight.float() for name, weight in load_file(path).items()}, path)
    model = load_model(llama, ReferenceOps())
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert model.head.any()
    assert model.final_norm.gain.any()


@pytest.fixture
def remembering(tmp_path, monkeypatch):
    """Lists the times that files are hashed."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(digests, "MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(digests, "SETTLING_SECONDS", -1)
    calls, real = [], digests._hash
    monkeypatch.setattr(digests, "_hash", lambda *given: calls.append(given) or real(*given))
    return calls


def test_untouched_weights_are_hashed_once(llama, remembering, tmp_path):
    first = fingerprint(llama)
    assert (fingerprint(llama), len(remembering)) == (first, 1)
    (note,) = (tmp_path / ".cache/lwt/fingerprints").iterdir()
    note.write_text(first[:9])
    assert fingerprint(llama) == first != fingerprint(llama, torch.int8)


def test_a_write_that_keeps_the_size_and_the_mtime_is_noticed(llama, remembering):
    path, first = llama / "model.safetensors", fingerprint(llama)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"ab")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint(llama) != first


def test_a_cache_that_cannot_be_written_costs_only_time(llama, remembering, tmp_path):
    (tmp_path / ".cache").touch()
    assert fingerprint(llama) == fingerprint(llama)
    assert len(remembering) == 2


@pytest.mark.parametrize(("in_terminal", "end"), [(True, "\r"), (False, "\n")])
def test_only_a_slow_load_shows_its_progress(llama, capsys, monkeypatch, in_terminal, end):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: in_terminal)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    load_model(llama, ReferenceOps())
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    load_model(llama, ReferenceOps())
    shown = capsys.readouterr().err
    assert shown.startswith(f"Loading the weights: 18%{end}")
    assert shown.endswith("Loading the weights: 100%\n")
