import pytest

from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps
from tests.helpers.families import TINY_CONFIGS, write_tiny
from tests.helpers.support import EOS, TINY

QUICK_FAMILIES = "lwt", "qwen3_5"


@pytest.fixture(scope="session")
def model(base_folder):
    return load_model(base_folder, CpuOps(2))


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """Of each family, with the token ids of `model`."""
    folder = tmp_path_factory.mktemp("tiny")
    models = {}
    for family in TINY_CONFIGS:
        changes = {"vocab_size": TINY.vocab_size, "eos_token_id": EOS}
        changes |= {"window": 256} if family == "microgpt" else {}
        models[family] = load_model(write_tiny(folder / family, family, **changes), CpuOps(2))
    return models


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(family, marks=() if family in QUICK_FAMILIES else pytest.mark.slow)
        for family in TINY_CONFIGS
    ],
)
def any_model(request, tiny_models):
    return tiny_models[request.param]
