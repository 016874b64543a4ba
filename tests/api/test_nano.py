"""The main job: the embedded model, as a new user meets it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.launch import running_server
from lwt_server.catalog.catalog import DEFAULT_MODEL
from lwt_server.catalog.locate import EMBEDDED
from tests.helpers.support import complete

EXAMPLES = Path(__file__).parents[2] / "clients" / "examples"


@pytest.fixture(scope="module")
def nano():
    with running_server() as server, httpx.Client(base_url=server.url) as client:
        yield client


def test_it_fits_in_16_mb():
    assert sum(path.stat().st_size for path in (EMBEDDED / DEFAULT_MODEL).iterdir()) <= 16e6


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("What is the capital of France?", "The capital of France is Paris."),
        ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
    ],
)
def test_it_answers_and_stops(nano, question, answer):
    (choice,) = complete(nano, prompt=question, seed=0)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (answer, "stop")


def run_example(nano, *command):
    environment = os.environ | {"LWT_URL": str(nano.base_url).rstrip("/")}
    return subprocess.check_output(command, env=environment, text=True)


def test_the_curl_example(nano):
    *events, done = run_example(nano, EXAMPLES / "stream.sh").strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert "Paris" in "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert done == "data: [DONE]"


def test_the_session_examples(nano):
    *_, second = run_example(nano, EXAMPLES / "session.sh").splitlines()
    assert json.loads(second)["usage"]["prompt_tokens_details"]["cached_tokens"] > 15
    first, *_, turns = run_example(nano, sys.executable, EXAMPLES / "sessions.py").splitlines()
    assert ("Paris" in first, turns) == (True, "[1, 2, 2]")


@pytest.mark.skipif(
    not ((EXAMPLES / "node_modules").exists() or os.environ.get("REQUIRE_TOOLS")), reason="no npm"
)
def test_the_node_example(nano):
    assert "Paris" in run_example(nano, "node", EXAMPLES / "stream.mjs")


def test_the_python_example(nano):
    assert "Paris" in run_example(nano, sys.executable, EXAMPLES / "stream.py")
