"""The package as it is installed, outside the checkout."""

import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.launch import LWT, running_server
from lwt_server.api.routes.playground import FILES

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_wheel_serves_the_embedded_model_and_the_playground(tmp_path, monkeypatch):
    install = "install", "--no-deps", "--no-build-isolation", "--no-compile", "--target", tmp_path
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *install, ROOT], check=True)
    monkeypatch.chdir("/")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    places = "import lwt_client as a, lwt_engine as b, lwt_server as c; print(a, b, c)"
    assert (
        subprocess.check_output([sys.executable, "-c", places], text=True).count(str(tmp_path)) == 3
    )
    with running_server("--device", "cpu") as server:
        assert {httpx.get(server.url + path).status_code for path in FILES} == {200}
        assert f"Playground: {server.url}/\n" in server.log
        curl = server.log.partition("Try: ")[2].splitlines()[0]
        assert "Paris" in subprocess.check_output(curl, shell=True, text=True)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", LWT, "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "fastapi", "openai", "sqlalchemy", "ray"})
