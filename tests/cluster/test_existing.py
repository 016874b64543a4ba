"""A cluster of two nodes, started as the manual says, and the shipped configs."""

import os
import secrets
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from benchmarks.launch import running_server
from benchmarks.postgres import free_port
from tests.helpers.sessions import assert_continues, cached, create, refusal
from tests.helpers.support import complete, eventually, failed_start, stream

DEPLOY = Path(__file__).parents[2] / "deploy"
KEY = {"Authorization": "Bearer key"}


def command(program, *arguments):
    path = Path(sys.executable).with_name(program)
    return ["sh", "-c", '. "$0" && exec "$@"', DEPLOY / "ray.env", path, *arguments]


def answers(url, status=200):
    try:
        return httpx.get(url).status_code == status
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def cluster(store_url):
    """The variables with which to join it."""
    address = f"127.0.0.1:{(port := free_port())}"
    joining = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ADDRESS": address}
    variables = os.environ | joining | {"LWT_STORE": store_url, "LWT_API_KEYS": "key"}
    start = "start", "--block", "--num-cpus=1", "--object-store-memory=200000000"
    nodes = []
    try:
        for role in (
            ["--head", f"--port={port}"],
            [f"--address={address}", "--dashboard-agent-listen-port=0"],
        ):
            node = psutil.Popen(
                command("ray", *start, *role), env=variables, stdout=subprocess.PIPE
            )
            nodes.append(node)
            assert any(b"Ray runtime started" in line for line in node.stdout)
        yield joining
    finally:
        for process in [p for node in nodes for p in (node, *node.children(recursive=True))]:
            process.kill()


def test_sqlite_is_refused_across_nodes(cluster):
    assert "SQLite cannot be shared between machines" in failed_start("--replicas", "2", **cluster)


@pytest.fixture
def deployed(cluster):
    variables = os.environ | {"RAY_AUTH_TOKEN": cluster["RAY_AUTH_TOKEN"]}
    subprocess.run(command("serve", "deploy", DEPLOY / "serve.yaml"), env=variables, check=True)
    yield
    subprocess.run(command("serve", "shutdown", "--yes"), env=variables, check=True)


def health(client):
    """Both nodes' proxies share the port, and one that has just started answers in plain text."""
    response = client.get("/health")
    return response.json() if response.is_success else {}


def test_the_serve_config(deployed):
    assert answers("http://127.0.0.1:8265/api/serve/applications/", 401)
    eventually(lambda: answers("http://127.0.0.1:8000/health"), patience=180)
    with httpx.Client(base_url="http://127.0.0.1:8000", headers=KEY, timeout=30) as client:
        eventually(lambda: health(client).get("replicas") == 2)
        stranger = client.get("/v1/models", headers={"Authorization": "Bearer other"})
        assert refusal(stranger) == (401, "invalid_api_key")
        turn = {"session": create(client), "prompt": "What is the capital of France?", "seed": 0}
        assert "Paris" in "".join(event["choices"][0]["text"] for event in stream(client, **turn))
        assert cached(complete(client, **turn)) > 0
        endless = {"prompt": "a", "max_tokens": 250_000, "ignore_eos": True, "stream": True}
        with client.stream("POST", "/v1/completions", json=endless) as response:
            next(response.iter_lines())
        eventually(lambda: health(client).get("running") == 0, patience=5)


def test_lwt_serve_joins_it_and_takes_over_from_one_that_was_killed(
    cluster, base_folder, store_url
):
    flags = base_folder, "--replicas", "2", "--store", store_url, "--port", str(free_port())
    with running_server(*flags, **cluster) as server, httpx.Client(base_url=server.url) as client:
        assert_continues(client, base_folder, session := create(client), [], probe=[5, 6])
        server.process.kill()
    with running_server(*flags, **cluster) as server, httpx.Client(base_url=server.url) as client:
        assert client.get("/health").json()["replicas"] == 2
        assert_continues(client, base_folder, session, [5, 6])


def test_the_kuberay_config_has_a_token_and_reports_nothing():
    spec = yaml.safe_load((DEPLOY / "kuberay.yaml").read_text())["spec"]
    (ours,), (tested,) = (
        yaml.safe_load(text)["applications"]
        for text in (spec["serveConfigV2"], (DEPLOY / "serve.yaml").read_text())
    )
    assert ours | {"args": None} == tested | {"args": None}
    nodes = spec["rayClusterConfig"]
    assert nodes["authOptions"] == {"mode": "token"}
    for group in nodes["headGroupSpec"], *nodes["workerGroupSpecs"]:
        (container,) = group["template"]["spec"]["containers"]
        assert {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"} in container["env"]
