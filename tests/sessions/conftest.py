from tests.store.conftest import new_store_url  # noqa: F401
