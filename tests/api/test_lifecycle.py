"""Disconnects, overload, a dead engine, start-up and shutdown, on real processes."""

import json
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from benchmarks.contenders import peak_bytes
from benchmarks.launch import running_server
from tests.helpers.support import complete, eventually, failed_start, text_of

# Never finishes during a test.
LONG = {"prompt": "a", "max_tokens": 250_000, "ignore_eos": True}


def load(client):
    health = client.get("/health").json()
    return health["running"], health["waiting"]


def send(server, route="completions", **fields):
    """A request on a socket of its own, whose reply is not read."""
    url, body = httpx.URL(server.url), json.dumps(fields)
    connection = socket.create_connection((url.host, url.port))
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def engine_of(server):
    (engine,) = psutil.Process(server.process.pid).children()
    return engine


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("fields", [LONG, {"prompt": [5] * 250_000}], ids=["decode", "prefill"])
def test_a_disconnect_frees_its_slot_or_its_place_in_the_queue(server, client, streamed, fields):
    before = text_of(client, prompt="b", seed=1)
    with ExitStack() as connections:
        for _ in range(6):
            connections.enter_context(send(server, stream=streamed, **fields))
        eventually(lambda: load(client) == (4, 2))
    assert text_of(client, prompt="b", seed=1) == before
    # Had they run on, the two that were queued would still be running.
    assert load(client) == (0, 0)


@pytest.mark.parametrize("fields", [{"prompt": "a", "n": 128}, {"prompt": [5] * 500_000}])
def test_a_full_queue_is_a_429(server, client, fields):
    engine = engine_of(server)
    with ExitStack() as held:
        engine.suspend()
        held.callback(engine.resume)
        for _ in range(16):
            connection = held.enter_context(send(server, stream=True, **fields))
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        response = client.post("/v1/completions", json=fields)
    assert (response.status_code, response.json()["error"]["type"]) == (429, "rate_limit_error")
    assert "retry-after" in response.headers
    eventually(lambda: client.post("/v1/completions", json={"prompt": "a"}).status_code == 200)
    eventually(lambda: load(client) == (0, 0))


def test_requests_that_are_held_back_count_against_the_queue(server, client):
    engine, body = engine_of(server), {"input": "a", "max_output_tokens": 1}
    with ExitStack() as held:
        engine.suspend()
        held.callback(engine.resume)
        for _ in range(15):
            connection = held.enter_context(send(server, prompt="a", n=128, stream=True))
            assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        for _ in range(128):
            held.enter_context(send(server, "responses", **body))
        eventually(lambda: load(client)[1] >= 64)
        assert client.post("/v1/responses", json=body).status_code == 429
    eventually(lambda: client.post("/v1/responses", json=body).status_code == 200)
    eventually(lambda: load(client) == (0, 0))


def interrupt_requests(client, interruption):
    """Run a plain request and two streams, one queued; return the three error messages."""
    with ThreadPoolExecutor() as pool:
        plain, *streams = [
            pool.submit(client.post, "/v1/completions", json=LONG | {"stream": streamed})
            for streamed in (False, True, True)
        ]
        eventually(lambda: load(client) == (2, 1))
        interruption()
    assert plain.result().status_code == 503
    errors = [plain.result().json()]
    for response in streams:
        *_, error, done, _ = response.result().text.split("\n\n")
        assert done == "data: [DONE]"
        errors.append(json.loads(error.removeprefix("data: ")))
    return [error["error"]["message"] for error in errors]


@pytest.fixture
def own_server(base_folder):
    with (
        running_server(
            base_folder, "--slots", "2", "--device", "cpu", "--drain-seconds", "1"
        ) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        yield server, client


def test_when_the_engine_dies_every_request_gets_an_error_and_it_restarts(own_server):
    server, client = own_server
    before = text_of(client, prompt="b", seed=1)
    messages = interrupt_requests(client, engine_of(server).kill)
    assert all("engine died" in message for message in messages)
    assert client.get("/health").status_code == 503
    assert client.post("/v1/completions", json={"prompt": "b", "stream": True}).status_code == 503
    eventually(lambda: client.get("/health").status_code == 200)
    assert text_of(client, prompt="b", seed=1) == before


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_shutdown_ends_every_request_with_an_error(own_server, signal_number):
    server, client = own_server
    engine = engine_of(server)
    messages = interrupt_requests(client, lambda: server.process.send_signal(signal_number))
    assert all("shutting down" in message for message in messages)
    server.process.wait()
    assert "Traceback" not in server.log
    assert not engine.is_running()


def test_the_engine_does_not_outlive_a_killed_server(own_server):
    server, _ = own_server
    engine = engine_of(server)
    server.process.kill()

    def has_ended():
        try:
            return engine.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


def test_settings_come_from_the_environment(base_folder, tmp_path):
    shutil.copytree(base_folder, tmp_path / "models" / "mine")
    settings = {
        "MODELS": "mine",
        "DATA_DIR": str(tmp_path),
        "HOST": "127.0.0.2",
        "THREADS": "1",
        "DEVICE": "cpu",
    }
    with running_server(**{f"LWT_{name}": value for name, value in settings.items()}) as server:
        assert server.url.startswith("http://127.0.0.2:")
        assert httpx.get(f"{server.url}/v1/models").json()["data"][0]["id"] == "mine"
        assert httpx.get(f"{server.url}/health").json()["device"] == "cpu, 1 thread"


def test_a_start_that_fails_says_why(server, base_folder, tmp_path):
    assert "nowhere is not a folder" in failed_start("nowhere")
    assert "Two models are named base" in failed_start(base_folder, base_folder)
    assert "in use" in failed_start(base_folder, "--port", str(httpx.URL(server.url).port))
    broken = shutil.copytree(base_folder, tmp_path / "broken")
    (broken / "model.safetensors").write_text("not weights")
    assert "model.safetensors" in failed_start(broken, "--port", "0")


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(base_folder):
    with (
        running_server(base_folder) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        engine, body = engine_of(server), LONG | {"max_tokens": 50, "stream": True}
        engine.suspend()
        with client.stream("POST", "/v1/completions", json=body) as response:
            server.process.terminate()
            eventually(lambda: client.get("/health").json()["status"] == "draining")
            refused = [
                client.post(f"/v1/{route}", json={"prompt": None, "input": "a"})
                for route in ("completions", "responses")
            ]
            # Longer than sse-starlette lets a stream run once uvicorn is ending, or go unpinged.
            time.sleep(16)
            engine.resume()
            events = response.read().decode()
        server.process.wait(timeout=10)
    assert [(r.status_code, r.headers["retry-after"]) for r in refused] == [(503, "2")] * 2
    assert ('"finish_reason":"length"' in events, "error" in events) == (True, False)
    assert re.fullmatch(r"(data: [^\r\n]+\n\n)+", events)


def test_a_reader_that_stalls_holds_up_only_itself(server, client):
    with send(server, **LONG | {"max_tokens": 8000, "logprobs": 20, "stream": True}) as stalled:
        assert stalled.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        assert text_of(client, prompt="b", seed=1)
        eventually(lambda: load(client) == (0, 0))
        size = 0
        with stalled.makefile("rb") as lines:
            while b"[DONE]" not in (line := lines.readline()):
                assert line
                size += len(line)
    # More than the sockets' buffers hold, so the server's writes did block.
    assert size > 5 << 20


def test_a_million_tokens_are_read_in_bounded_memory_beside_other_requests(micro_folder):
    with (
        running_server(micro_folder, "--device", "cpu") as server,
        httpx.Client(base_url=server.url, timeout=200) as client,
        ThreadPoolExecutor() as pool,
    ):
        before, others = peak_bytes(server.process.pid), 0
        long = pool.submit(complete, client, prompt="many words " * 91_000, max_tokens=1)
        while not long.done():
            complete(client, prompt="b", max_tokens=2)
            others += 1
        assert long.result()["usage"]["prompt_tokens"] == 1_001_000
        assert others > 10
        assert peak_bytes(server.process.pid) - before < 150 << 20
