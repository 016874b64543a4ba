"""Owners and `lwt store`, on PostgreSQL and through replicas."""

from contextlib import closing

import httpx

from benchmarks.launch import running_server
from lwt_server.flags.keys import Key
from tests.helpers.sessions import checked, refusal
from tests.store.test_owners import *  # noqa: F403
from tests.store.test_owners import Store


def test_replicas_that_start_together_give_a_name_its_keys_data(postgres, base_folder, tmp_path):
    store = Store(tmp_path, url := postgres.new_database())
    with closing(store.database):
        for key in "s3cret-old", "s3cret-lost":
            store.add(Key(key).owner, "a")
    (file := tmp_path / "keys.toml").write_text("ann = ['s3cret-old', 's3cret-new']")
    flags = "--replicas", "2", "--store", url, "--device", "cpu", "--slots", "4"
    with running_server(base_folder, *flags, LWT_API_KEYS_FILE=str(file)) as server:

        def listing(key):
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.get(f"{server.url}/v1/sessions", headers=headers, timeout=60)

        assert [session["id"] for session in checked(listing("s3cret-new"))["data"]] == ["a"]
        assert refusal(listing("s3cret-lost")) == (401, "invalid_api_key")
        assert "1 session and 0 responses that no configured key reaches" in server.log
        assert "s3cret" not in server.log
