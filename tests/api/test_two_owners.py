"""One key's flood, as another key meets it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from benchmarks.launch import running_server
from tests.helpers.sessions import create, log_of
from tests.helpers.support import TINY, complete, eventually

LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def owners(base_folder):
    """They have one slot between them, and room for one snapshot."""
    flags = "--device", "cpu", "--slots", "1", "--cache-memory", str(TINY.state_bytes + 20_000)
    with (
        running_server(base_folder, *flags, LWT_API_KEYS="key-a key-b") as server,
        ExitStack() as s,
    ):
        yield [
            s.enter_context(httpx.Client(base_url=server.url, headers=key, timeout=60))
            for key in ({"Authorization": "Bearer key-a"}, {"Authorization": "Bearer key-b"})
        ]


def is_idle(client):
    health = client.get("/health").json()
    return not (health["running"] or health["waiting"])


def test_a_full_queue_refuses_only_the_owner_who_filled_it(owners):
    flooder, other = owners
    with ExitStack() as held:
        for _ in range(16):
            stream = flooder.stream("POST", "/v1/completions", json=LONG | {"n": 128})
            assert held.enter_context(stream).status_code == 200
        assert flooder.post("/v1/completions", json=LONG | {"n": 128}).status_code == 429
        assert complete(other, prompt="b", max_tokens=1, n=3)["usage"]["completion_tokens"] == 3
    eventually(lambda: is_idle(other))


def test_a_turn_that_is_paused_and_loses_its_state_is_the_same_turn(owners):
    flooder, other = owners
    turn = {"prompt": [5, 6] * 1200, "max_tokens": 400, "ignore_eos": True, "seed": 1}
    turn |= {"echo": True, "logprobs": 1, "frequency_penalty": 1}
    quiet, paused = create(other), create(other)
    complete(other, session=quiet, prompt=[1, 2, 3, 4], max_tokens=0)
    expected = complete(other, session=quiet, **turn)
    complete(other, session=paused, prompt=[1, 2, 3, 4], max_tokens=0)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(complete, other, session=paused, **turn)
        while not pending.done():
            # Each takes the slot, and its snapshots push the paused one out.
            complete(flooder, session=create(flooder), prompt=[7, 8], max_tokens=3)
    actual = pending.result()
    assert actual["usage"]["prompt_tokens_details"]["cached_tokens"] == 3
    assert (actual["choices"], actual["usage"]) == (expected["choices"], expected["usage"])
    assert log_of(other, paused) == log_of(other, quiet)
