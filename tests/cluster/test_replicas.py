"""Two replicas with a key: routing, ports, failures and stopping."""

import asyncio
import ipaddress
import json
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import AsyncMock, Mock

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import PlainTextResponse

from benchmarks.launch import LWT, replica_processes, running_server
from benchmarks.postgres import PASSWORD, free_port
from lwt_server.cluster.front import _hand_over
from lwt_server.cluster.replica import Replica
from lwt_server.options import Options
from lwt_server.serve import Server
from tests.helpers.sessions import (
    assert_continues,
    cached,
    checked,
    create,
    export,
    log_of,
    refusal,
)
from tests.helpers.support import complete, eventually, failed_start

ENDLESS = {"prompt": "a", "max_tokens": 250_000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def pair(base_folder, store_url):
    """With no snapshots in the store, so that cached tokens show which replica was asked."""
    flags = "--replicas", "2", "--store", store_url, "--cache-disk", "0", "--slots", "8"
    with running_server(base_folder, *flags, "--drain-seconds", "2", LWT_API_KEYS="key") as server:
        yield server


@pytest.fixture(scope="module")
def http(pair):
    with httpx.Client(base_url=pair.url, headers={"Authorization": "Bearer key"}, timeout=60) as c:
        yield c


def health(http):
    return http.get("/health").json()


def samples(http, name):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_ray_listens_only_on_loopback_and_demands_its_token(pair):
    processes = psutil.Process(pair.process.pid).children(recursive=True)
    sockets = [connection for process in processes for connection in process.net_connections()]
    hosts = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == psutil.CONN_LISTEN]
    assert len(hosts) > 5
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts), hosts
    commands = {" ".join(process.cmdline()): process for process in processes}
    assert not any("dashboard/dashboard.py" in command for command in commands)
    (store,) = (process for process in processes if process.name() == "gcs_server")
    assert store.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    assert store.environ()["RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS"] == "1"
    (port,) = {s.laddr.port for s in store.net_connections() if s.status == psutil.CONN_LISTEN}
    joining = "--replicas", "1", "--ray-address", f"127.0.0.1:{port}"
    assert "Cannot join the Ray cluster" in failed_start(*joining, RAY_AUTH_TOKEN="wrong")


def test_turns_find_their_state_with_no_header(http):
    for token in range(20):
        complete(http, session=(session := create(http)), prompt=[token] * 9, max_tokens=0)
        assert b'"state"' in export(http, session)
        assert cached(complete(http, session=session, prompt=[6], max_tokens=1)) == 8
    busy = {s.labels["replica"] for s in samples(http, "lwt_cached_tokens_total") if s.value}
    assert len(busy) == 2


def test_a_chain_of_responses_stays_on_its_replica(http):
    fields = {"input": "a", "max_output_tokens": 1}
    previous = checked(http.post("/v1/responses", json=fields))
    for _ in range(10):
        body = fields | {"previous_response_id": previous["id"]}
        reply = checked(http.post("/v1/responses", json=body))
        hit = reply["usage"]["input_tokens_details"]["cached_tokens"]
        assert hit >= previous["usage"]["input_tokens"] - 1
        previous = reply


def test_keys_limits_health_and_metrics(pair, http):
    for path in "/metrics", "/v1/models":
        assert refusal(httpx.get(pair.url + path)) == (401, "invalid_api_key")
    assert httpx.get(pair.url).status_code == 200
    assert http.post("/v1/completions", content=bytes(17 << 20)).status_code == 413
    assert http.post("/v1/completions", content=iter([bytes(1 << 20)] * 17)).status_code == 413
    assert checked(http.post("/v1/trace", json={"prompt": [1, 2]}))["half_lives"]
    report = checked(httpx.get(f"{pair.url}/health"))
    assert (report["status"], report["replicas"], report["slots"]) == ("ok", 2, {"base": 16})
    statuses = Counter()
    for sample in samples(http, "lwt_requests_total"):
        statuses[sample.labels["status"]] += sample.value
    assert (statuses["401"], statuses["413"]) == (2, 2)
    request_id = http.get("/v1/sessions/private-words").headers["x-request-id"]
    eventually(lambda: request_id in pair.log)
    assert "private-words" not in pair.log
    assert "failed" not in pair.log


@pytest.mark.parametrize("streamed", [True, False])
def test_a_disconnect_frees_the_slot_and_drops_the_turn(http, base_folder, streamed):
    body = ENDLESS | {"session": (session := create(http)), "stream": streamed}
    if streamed:
        with http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            assert health(http)["running"] == 1
    else:
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json=body, timeout=0.5)
    eventually(lambda: health(http)["running"] == 0, patience=5)
    assert_continues(http, base_folder, session, [])


def test_without_the_database_only_sessions_fail_and_then_recover(
    pair, http, postgres, base_folder
):
    sessions = [create(http) for _ in range(6)]
    for session in sessions:
        complete(http, session=session, prompt=[5, 6], max_tokens=0)
    postgres.crash()
    try:
        for session in sessions:
            response = http.post("/v1/completions", json={"session": session, "prompt": "a"})
            assert refusal(response) == (503, "store_unavailable")
            assert str(postgres.port) not in response.text
            complete(http, prompt="a", max_tokens=1)
        assert (health(http)["status"], health(http)["snapshot_bytes"]["disk"]) == (
            "degraded",
            None,
        )
    finally:
        postgres.start()
    for session in sessions:
        assert_continues(http, base_folder, session, [5, 6])
    assert PASSWORD not in pair.log


def test_health_goes_on_while_a_replica_hangs(pair, http):
    (frozen := replica_processes(pair)[0]).suspend()
    try:
        report = checked(http.get("/health"))
    finally:
        frozen.resume()
    assert (report["status"], report["replicas"], report["slots"]) == ("ok", 1, {"base": 8})
    eventually(lambda: health(http)["replicas"] == 2)


class Talker:
    """Sends a session's turns, and repeats each that fails under the same key."""

    def __init__(self, http, streamed):
        self.http, self.streamed, self.session = http, streamed, create(http)
        self.log, self.turns, self.failures = [], 0, 0

    def talk(self, until):
        while not until.is_set():
            prompt, token = [10 + self.turns % 200], 65 + self.turns % 26
            body = {"session": self.session, "prompt": prompt, "stream": self.streamed}
            body |= {"max_tokens": 20, "logit_bias": {str(token): 100}}
            while not self._is_acknowledged(body):
                self.failures += 1
            self.log += [*prompt, *[token] * 20]
            self.turns += 1

    def _is_acknowledged(self, body):
        key = {"Idempotency-Key": str(self.turns)}
        response = self.http.post("/v1/completions", json=body, headers=key)
        if response.status_code != 200:
            assert (response.status_code, list(response.json())) == (503, ["error"])
            return False
        assert not self.streamed or response.text.endswith("data: [DONE]\n\n")
        return '"error"' not in response.text


def test_killing_a_replica_under_load_loses_no_acknowledged_turn(pair, http, base_folder):
    talkers, done = (
        [Talker(http, streamed=index % 2 == 0) for index in range(24)],
        threading.Event(),
    )

    def all_go_on():
        counts = [talker.turns for talker in talkers]
        eventually(lambda: all(t.turns > n + 1 for t, n in zip(talkers, counts, strict=True)))

    victim = replica_processes(pair)[0]
    orphans = victim.children()
    with ThreadPoolExecutor(len(talkers)) as threads:
        runs = [threads.submit(talker.talk, done) for talker in talkers]
        try:
            all_go_on()
            victim.send_signal(signal.SIGKILL)
            all_go_on()
        finally:
            done.set()
        for run in runs:
            run.result()
    assert sum(talker.failures for talker in talkers) > 0
    eventually(lambda: health(http).get("replicas") == 2, patience=120)
    assert not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in orphans)
    for talker in talkers:
        assert log_of(http, talker.session) == talker.log
        assert_continues(http, base_folder, talker.session, talker.log)
    assert health(http)["running"] == 0


def test_sigterm_drains_and_then_leaves_nothing_running(pair, http):
    processes = psutil.Process(pair.process.pid).children(recursive=True)
    with http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        pair.process.terminate()
        eventually(lambda: health(http)["status"] == "draining")
        assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        *_, failure, done = lines
    assert "shutting down" in json.loads(failure.removeprefix("data: "))["error"]["message"]
    assert done == "data: [DONE]"
    assert pair.process.wait(60) == -signal.SIGTERM
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    assert "Traceback" not in pair.log


def test_while_loading_it_answers_as_one_server_and_can_be_stopped(base_folder, tmp_path):
    port, site = free_port(), "http://site.test"
    flags = "--replicas", "1", "--port", str(port), "--allow-origin", site, "--api-key", "key"
    with (
        # Not in `tmp_path`, which is too long for Ray's sockets.
        TemporaryDirectory() as scratch,
        (log := tmp_path / "log").open("w") as file,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"Origin": site}) as client,
    ):
        command = [LWT, "serve", base_folder, *flags, "--data-dir", tmp_path]
        process = psutil.Popen(command, stderr=file, env=os.environ | {"TMPDIR": scratch})
        try:
            eventually(lambda: "Loading" in log.read_text())
            report, stranger = client.get("/health"), client.get("/v1/models")
            refused = client.get("/v1/models", headers={"Authorization": "Bearer key"})
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(60)
        assert list(Path(scratch).iterdir()) == []
    assert (report.status_code, report.json()["status"]) == (503, "loading")
    assert (stranger.status_code, refused.status_code) == (401, 503)
    assert refused.headers["access-control-allow-origin"] == site
    assert refused.headers["x-request-id"] in log.read_text()
    assert "Traceback" not in log.read_text()


def test_replicas_on_one_machine_share_sqlite(base_folder):
    with (
        running_server(base_folder, "--replicas", "2") as server,
        httpx.Client(base_url=server.url) as client,
    ):
        for _ in range(8):
            assert_continues(client, base_folder, create(client), [])


def test_any_error_while_starting_is_the_servers_failure():
    served = AsyncMock(
        app=PlainTextResponse(), start=AsyncMock(side_effect=(error := ConnectionError()))
    )
    served.catalog.models = {}
    (server := Server(served, Options(port=0))).run()
    assert server.failure is error


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--pool-memory", "1KB"], "its share of --pool-memory"),
        (["--device", "gpu"], "takes a GPU"),
    ],
)
def test_a_replica_that_cannot_start_says_why(base_folder, flags, cause):
    message = failed_start(
        base_folder, "--port", "0", "--replicas", "64" if "gpu" in flags else "1", *flags
    )
    assert cause in message.splitlines()[-1]


@pytest.mark.parametrize("is_same_replica", [True, False])
def test_a_large_body_is_no_argument_of_the_long_call(is_same_replica):
    """Unless the router picks another replica than the one that has it."""
    body, given, relayed = bytes(100_000), [], []

    async def app(scope, receive, send):
        await send({"body": (await receive())["body"]})

    def replica():
        return Mock(_service=Mock(app=app), _requests=set(), _deposits={})

    def answer(scope, parcel):
        given.append(type(parcel))
        batches = Replica.answer(second, scope, parcel)
        return Mock(__aiter__=lambda self: self, __anext__=lambda _: anext(batches))

    first, handle = replica(), Mock()
    second = first if is_same_replica else replica()
    handle.deposit.remote = partial(Replica.deposit, first)
    handle.options().answer.remote = answer
    asyncio.run(_hand_over(handle, {}, body, Mock(send=AsyncMock(side_effect=relayed.extend))))
    assert (given, relayed) == ([str] if is_same_replica else [str, bytes], [{"body": body}])
    assert not second._deposits
