import json
import os
import signal

import httpx
import openai
import pytest
from hypothesis import settings

from benchmarks.launch import running_server
from benchmarks.untrained import write_untrained
from lwt_engine.devices.backends import gpu_backend
from lwt_engine.ops.cpu.backend import CpuOps
from lwt_engine.ops.reference import ReferenceOps
from tests.helpers.families import ALPHABET, TEMPLATES, microgpt_json, write_mamba
from tests.helpers.interpreter import some_gpu
from tests.helpers.op_cases import poisoned_buffers  # noqa: F401
from tests.helpers.sessions import serving
from tests.helpers.support import INSTRUCT, MICRO, SPARE_ROWS, TINY

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A worker that took one of these last would run on alone. Roughly the longest first.
LONG_FILES = [
    "tests/sessions/test_durability.py",
    "tests/engine/test_devices.py",
    "tests/ops/test_gpu.py",
    "tests/importing/test_import.py",
    "tests/ops/test_ops.py",
    "tests/api/test_lifecycle.py",
    "tests/api/test_playground.py",
    "tests/deploy/test_containers.py",
    "tests/engine/test_engine.py",
    "tests/engine/test_checks.py",
    "tests/models/test_families.py",
    "tests/importing/test_import_storage.py",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {file: place for place, file in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture(scope="session", autouse=True)
def never_the_users_data(tmp_path_factory):
    os.environ["LWT_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def store_url():
    """SQLite. The cluster's tests give PostgreSQL's."""


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    return write_untrained(tmp_path_factory.mktemp("models") / "base", TINY, SPARE_ROWS)


@pytest.fixture(scope="session")
def instruct_folder(tmp_path_factory):
    """The same weights as `base_folder`."""
    return write_untrained(tmp_path_factory.mktemp("models") / "instruct", INSTRUCT, SPARE_ROWS)


@pytest.fixture(scope="session")
def micro_folder(tmp_path_factory):
    return write_untrained(tmp_path_factory.mktemp("models") / "micro", MICRO)


BACK_ENDS = {
    "reference": ReferenceOps,
    "cpu": lambda: CpuOps(threads=2),
    "gpu": lambda: gpu_backend(some_gpu(), "kernels").ops,
}


@pytest.fixture(scope="session", params=["reference", "cpu"])
def ops(request):
    """The back ends that are quick on any machine."""
    return BACK_ENDS[request.param]()


@pytest.fixture(scope="session", params=BACK_ENDS)
def any_ops(request):
    return BACK_ENDS[request.param]()


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def kernels(request):
    return BACK_ENDS[request.param]()


@pytest.fixture(scope="session")
def server(base_folder, instruct_folder):
    with running_server(
        base_folder,
        instruct_folder,
        "--slots",
        "4",
        "--device",
        "cpu",
        "--allow-host",
        "lwt.example",
    ) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with httpx.Client(base_url=server.url, timeout=60) as http:
        yield http


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """A Mamba-2 for each of `TEMPLATES` and one with none, and a microgpt of three layers."""
    folder = tmp_path_factory.mktemp("families")
    for name, (make_tokenizer, template) in TEMPLATES.items():
        write_mamba(folder / name, make_tokenizer, template)
    write_mamba(folder / "untemplated", TEMPLATES["llama"][0], None)
    (folder / "deep.json").write_text(json.dumps(microgpt_json(ALPHABET, layers=3)))
    return folder


@pytest.fixture(scope="session")
def families(family_folder, tmp_path_factory):
    """A client of a server of those, whose default is the embedded microgpt."""
    models = "microgpt", *family_folder.iterdir()
    with serving(tmp_path_factory.mktemp("data"), *models, "--slots", "4") as http:
        yield http


@pytest.fixture(scope="session")
def sdk(server):
    """It raises on a reply that does not match its types."""
    options = {"max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", **options)
