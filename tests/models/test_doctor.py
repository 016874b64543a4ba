"""What `lwt doctor` says of the model itself."""

import re
import sys

import pytest

from lwt_engine.engine import Engine
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.reference import ReferenceOps
from lwt_server.catalog.locate import locate
from lwt_server.importing.doctor import ModelDoctor
from tests.helpers.families import write_tiny


@pytest.fixture
def verdict(capsys):
    """The number of faults, and the lines by their labels."""

    def verdict(folder, ops=None):
        doctor = ModelDoctor()
        doctor.judge_model(Engine(load_model(folder, ops or CpuOps(2)), 1), folder)
        lines = capsys.readouterr().out.splitlines()
        return doctor.faults, dict(line.split(maxsplit=1) for line in lines)

    return verdict


def test_a_trained_model_is_plausible(verdict, tmp_path):
    faults, lines = verdict(locate("lwt-nano", tmp_path)[0].folder)
    assert (faults, list(lines)) == (0, ["loss"])
    assert 1 < float(re.search(r"(\S+) bits a byte", lines["loss"])[1]) < 2.2


def test_a_model_that_cannot_spell_english_is_not_judged(verdict, tmp_path):
    faults, lines = verdict(locate("microgpt", tmp_path)[0].folder)
    assert (faults, lines["loss"][:12]) == (0, "not measured")


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "mamba2"])
def test_random_weights_are_implausible_yet_agree_with_transformers(verdict, family, tmp_path):
    faults, lines = verdict(write_tiny(tmp_path, family))
    assert (faults, list(lines)) == (0, ["loss", "IMPLAUSIBLE", "transformers"])
    assert float(lines["transformers"].split()[-1]) < 0.005


def test_a_wrong_wiring_is_a_fault(verdict, tmp_path):
    ops = ReferenceOps()
    ops.rotate = lambda x, *_: x
    faults, lines = verdict(write_tiny(tmp_path, "llama"), ops)
    assert (faults, lines["FAULT"][:32]) == (1, "transformers gives other results")


def test_transformers_is_not_needed(verdict, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    faults, lines = verdict(write_tiny(tmp_path, "lfm2"))
    assert (faults, lines["transformers"][:13]) == (0, "not installed")
