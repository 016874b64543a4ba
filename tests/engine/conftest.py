import pytest
from msgspec.structs import replace

from lwt_engine.diagnostics.untrained import MICROGPT, save_untrained
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.cpu.backend import CpuOps
from tests.helpers.families import MAMBA
from tests.helpers.support import EOS, TINY

FAMILIES = {"lwt": TINY, "mamba2": MAMBA, "microgpt": replace(MICROGPT, window=256)}


@pytest.fixture(scope="session")
def model(base_folder):
    return load_model(base_folder, CpuOps(2))


@pytest.fixture(scope="session", params=FAMILIES)
def any_model(request, tmp_path_factory):
    """Of each family, with the token ids of `model`."""
    config = replace(FAMILIES[request.param], vocab_size=TINY.vocab_size, eos_token_id=EOS)
    return load_model(save_untrained(tmp_path_factory.mktemp("family"), config), CpuOps(2))
