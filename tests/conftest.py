import httpx
import pytest
from hypothesis import settings

from benchmarks.launch import running_server
from benchmarks.untrained import write_untrained
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.reference import ReferenceOps
from tests.support import INSTRUCT, SPARE_ROWS, TINY

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    return write_untrained(tmp_path_factory.mktemp("models") / "base", TINY, SPARE_ROWS)


@pytest.fixture(scope="session")
def instruct_folder(tmp_path_factory):
    """The same weights as `base_folder`."""
    return write_untrained(tmp_path_factory.mktemp("models") / "instruct", INSTRUCT, SPARE_ROWS)


@pytest.fixture(scope="session", params=["reference", "cpu"])
def ops(request):
    return ReferenceOps() if request.param == "reference" else CpuOps(threads=2)


@pytest.fixture(scope="session")
def server(base_folder, instruct_folder):
    with running_server(base_folder, instruct_folder, "--slots", "4") as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http
