import pytest


@pytest.fixture(scope="module")
def new_store_url():
    """SQLite. The cluster's tests give a new database in PostgreSQL at each call."""
    return lambda: None
