"""Real Ray and a real PostgreSQL. `make test-cluster` runs these; `make test` does not."""

import pytest

from benchmarks.launch import running_server
from benchmarks.postgres import require_isolation, running_postgres


@pytest.fixture(scope="session", autouse=True)
def isolated():
    require_isolation()


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as running:
        yield running


@pytest.fixture(scope="module")
def store_url(postgres):
    return postgres.new_database()


@pytest.fixture(scope="session")
def server(base_folder, instruct_folder, postgres):
    """In place of the one that the tests of the API share."""
    flags = "--replicas", "2", "--store", postgres.new_database(), "--slots", "4", "--device", "cpu"
    with running_server(base_folder, instruct_folder, *flags) as running:
        yield running
