"""Calls on sessions, and what they must give."""

import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest
import safetensors.numpy

from benchmarks.launch import running_server
from lwt_server.store.sqlite import FILE_NAME
from tests.helpers.oracle import oracle_logprobs
from tests.helpers.support import complete

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"
"""What the first release wrote. Never make it anew: it stands for what users have stored."""
RETRY = {"x-stainless-retry-count": "1"}


@contextmanager
def serving(data_dir, *arguments):
    with (
        running_server(*arguments, "--data-dir", data_dir, "--device", "cpu") as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        client.server, client.process = server, server.process
        yield client


def store_flags(url):
    return ("--store", url) if url else ()


def sql(data_dir, statement):
    with closing(sqlite3.connect(data_dir / FILE_NAME)) as connection, connection:
        return connection.execute(statement).fetchall()


def checked(response):
    assert response.status_code == 200, response.text
    return response.json()


def create(client, **fields):
    return checked(client.post("/v1/sessions", json=fields))["id"]


def fork(client, session):
    return checked(client.post(f"/v1/sessions/{session}/fork"))["id"]


def delete(client, session):
    assert checked(client.delete(f"/v1/sessions/{session}"))["deleted"]


def export(client, session, **query):
    response = client.get(f"/v1/sessions/{session}/export", params=query)
    assert response.status_code == 200, response.text
    return response.content


def log_of(client, session):
    return safetensors.numpy.load(export(client, session, state=False))["tokens"].tolist()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def snapshot_bytes(client):
    return client.get("/health").json()["snapshot_bytes"]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def assert_continues(client, folder, session, log, probe=(7, 8, 9), **fields):
    """Read `probe` into the session, which must score it as a cold run after `log` does."""
    scoring = {"echo": True, "logprobs": 0, "max_tokens": 0}
    reply = complete(client, session=session, prompt=list(probe), **scoring, **fields)
    text = [*log, *probe]
    expected = [None, *oracle_logprobs(folder, text)[range(len(text) - 1), text[1:]]]
    actual = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert actual == pytest.approx(expected[len(log) :], abs=1e-4)
    assert reply["usage"]["prompt_tokens"] == len(text)
    return reply
