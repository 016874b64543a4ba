"""Data that changes owner, as its old and new owners see it through a server."""

import httpx
import pytest

from benchmarks.launch import running_server
from tests.helpers.sessions import assert_continues, cached, checked, create, log_of, refusal
from tests.helpers.support import complete, eventually
from tests.store.test_owners import lwt_store

pytestmark = pytest.mark.slow

HISTORY, SECRET = list(range(10, 40)), list(range(50, 70))


def holder_of(key, server):
    return httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=60)


def respond(client, **fields):
    body = {"input": "Go on.", "max_output_tokens": 2, "temperature": 0} | fields
    return checked(client.post("/v1/responses", json=body))


def make_data(client):
    """A session with a stored snapshot, one with no turn, and a response."""
    stored = client.get("/health").json()["snapshot_bytes"]["disk"]
    create(client, id="empty")
    complete(client, session=create(client, id="s", cache_salt="x"), prompt=HISTORY, max_tokens=0)
    eventually(lambda: client.get("/health").json()["snapshot_bytes"]["disk"] > stored)
    return respond(client)


def assert_data_goes_on(client, folder, response):
    wrong_salt = {"session": "s", "prompt": "a", "cache_salt": "y"}
    assert client.post("/v1/completions", json=wrong_salt).status_code == 400
    reply = assert_continues(client, folder, "s", HISTORY, SECRET, cache_salt="x")
    assert cached(reply) == len(HISTORY) - 1
    assert_continues(client, folder, "empty", [], SECRET)
    second = respond(client, previous_response_id=response["id"])
    assert second["usage"]["input_tokens"] > response["usage"]["total_tokens"]
    third = respond(client, previous_response_id=second["id"])
    assert (
        third["usage"]["input_tokens_details"]["cached_tokens"] >= second["usage"]["input_tokens"]
    )


@pytest.fixture
def flags(base_folder, tmp_path, store_url):
    store = ["--store", store_url] if store_url else []
    return base_folder, "--device", "cpu", "--data-dir", tmp_path, *store


def test_a_plain_key_is_given_a_name_and_rotated_and_loses_nothing(flags, base_folder, tmp_path):
    with (
        running_server(*flags, LWT_API_KEYS="s3cret-old s3cret-lost") as server,
        holder_of("s3cret-old", server) as old,
        holder_of("s3cret-lost", server) as lost,
    ):
        response = make_data(old)
        create(lost)
    (file := tmp_path / "keys.toml").write_text("ann = ['s3cret-old', 's3cret-new']")
    with running_server(*flags, "--api-keys-file", file) as server:
        with holder_of("s3cret-new", server) as new:
            assert_data_goes_on(new, base_folder, response)
        assert "ann now owns the 2 sessions and 1 response" in server.log
        assert "1 session and 0 responses that no configured key reaches" in server.log
        assert "s3cret" not in server.log


def test_a_former_owner_learns_nothing_beside_a_running_server(flags, base_folder, tmp_path):
    (file := tmp_path / "keys.toml").write_text("bob = 'key-bob'\neve = 'key-eve'")
    store_flags = flags[flags.index("--data-dir") :]
    with (
        running_server(*flags, "--api-keys-file", file) as server,
        holder_of("key-bob", server) as bob,
        holder_of("key-eve", server) as eve,
    ):
        response = make_data(eve)
        assert lwt_store("transfer", "eve", "bob", *store_flags).exit_code == 0
        assert refusal(eve.get("/v1/sessions/s")) == (404, "session_not_found")
        assert_data_goes_on(bob, base_folder, response)

        # Each guess is right, and retraces the steps that the session took.
        guess = {"prompt": [*SECRET, 1], "max_tokens": 1}
        assert cached(complete(eve, **guess)) == 0
        complete(eve, session=create(eve, id="s", cache_salt="x"), prompt=HISTORY, max_tokens=0)
        assert cached(complete(eve, session="s", **guess)) < len(HISTORY)

        assert lwt_store("delete", "bob", "--yes", *store_flags).exit_code == 0
        assert checked(bob.get("/v1/sessions"))["data"] == []
        assert log_of(eve, "s")[: len(HISTORY)] == HISTORY
