"""Choosing a device, falling back, the pool's budget and `lwt doctor`, on real processes."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.launch import LWT, running_server
from lwt_engine.shared.wire import Load, ModelToLoad
from lwt_server.engine_link import process
from tests.helpers.support import complete, eventually, failed_start, text_of

ROOT = Path(__file__).parents[2]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}


def simulated(faults=""):
    folders = ROOT / "tests/helpers/simulated", ROOT, *filter(None, [os.getenv("PYTHONPATH")])
    return {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "GPU_FAULTS": faults,
        # The default holds so many tiny states that reserving them takes seconds.
        "LWT_CACHE_GPU": "1MiB",
    }


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def health(server):
    return httpx.get(f"{server.url}/health").json()


@pytest.fixture(scope="module")
def without_gpu(micro_folder, base_folder, instruct_folder):
    """A server that is left to choose its device, with 5 MB of the pool for each model."""
    models = micro_folder, base_folder, instruct_folder
    with running_server(*models, "--device", "auto", "--pool-memory", "15 MB", **NO_GPU) as server:
        yield server


def test_a_gpu_serves_what_the_cpu_does(micro_folder, without_gpu):
    def reply_of(server):
        with httpx.Client(base_url=server.url, timeout=60) as client:
            fields = {"prompt": "Hello there", "seed": 1, "max_tokens": 6}
            scored = complete(client, **fields, logprobs=0)["choices"][0]["logprobs"]
            return text_of(client, **fields, top_p=0.9), scored["token_logprobs"]

    with running_server(micro_folder, "--device", "auto", "--slots", "2", **simulated()) as server:
        assert (health(server)["path"], health(server)["fallbacks"]) == ("graphs", {})
        gpu_text, gpu_logprobs = reply_of(server)
    cpu_text, cpu_logprobs = reply_of(without_gpu)
    assert gpu_text == cpu_text
    assert gpu_logprobs == pytest.approx(cpu_logprobs, abs=1e-4)


def test_a_demanded_cpu_is_no_fallback(server):
    assert (health(server)["path"], health(server)["fallbacks"]) == ("cpu", {})


@pytest.mark.parametrize(
    ("device", "faults", "path", "reasons"),
    [
        ("gpu", "graphs:wrong kernels:none", "kernels", ["differ from the reference"]),
        slow("gpu", "graphs:crash kernels:full", "torch", ["signal 9", "out of memory"]),
        slow("auto", "graphs:crash kernels:crash", "cpu", ["signal 9", "signal 9"]),
    ],
)
def test_the_next_path_that_is_right_is_used_and_reported(
    micro_folder, device, faults, path, reasons
):
    arguments = micro_folder, "--device", device, "--slots", "2"
    with running_server(*arguments, **simulated(faults)) as server:
        report = health(server)
        log = server.log
        reply = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"})
    assert (report["path"], reply.status_code) == (path, 200)
    assert list(report["fallbacks"]) == ["graphs", "kernels"][: len(reasons)]
    for (failed, reason), expected in zip(report["fallbacks"].items(), reasons, strict=True):
        assert expected in reason
        assert f"The {failed} path failed. {reason}" in log


@pytest.mark.slow
def test_an_engine_that_dies_on_graphs_restarts_without_them(micro_folder):
    with running_server(micro_folder, **simulated("graphs:none kernels:none")) as server:
        assert health(server)["path"] == "graphs"
        psutil.Process(server.process.pid).children()[0].kill()
        eventually(lambda: health(server)["path"] == "kernels")
        assert "signal 9" in health(server)["fallbacks"]["graphs"]


@pytest.mark.slow
def test_a_hang_falls_back_and_a_known_fault_of_the_host_is_named(micro_folder, monkeypatch):
    for name, value in (simulated("kernels:hang") | {"PATH": "", "CC": "missing"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(process, "GPU_START_SECONDS", 12)
    launcher = process.Launcher(
        Load([ModelToLoad(str(micro_folder), [0])], "auto", 1 << 20, 1, 1), False
    )

    async def start():
        async with launcher.start() as (_, loaded):
            return loaded.compute_path

    assert asyncio.run(start()) == "cpu"
    assert "--no-graphs" in launcher.fallbacks["graphs"]
    assert re.match("The engine did not start.*Install gcc", launcher.fallbacks["kernels"])


@pytest.mark.slow
def test_a_demanded_gpu_that_is_never_right_is_an_error(micro_folder):
    environment = simulated("graphs:crash kernels:crash torch:wrong")
    log = failed_start(micro_folder, "--device", "gpu", "--port", "0", **environment)
    assert re.search("Error: The GPU cannot be used.*differ from the reference", log)


def test_with_no_gpu_auto_takes_the_cpu_and_a_demand_is_an_error(micro_folder, without_gpu):
    report, log = health(without_gpu), without_gpu.log
    cause = report["fallbacks"]["gpu"]
    assert report["path"] == "cpu"
    assert f"Using the CPU. {cause}" in log
    log = failed_start(micro_folder, "--device", "gpu", "--port", "0", **NO_GPU)
    assert f"Error: The GPU cannot be used. {cause}" in log


def test_the_models_share_the_pools_budget(without_gpu):
    each = 4 * 2 * 4 * 2 * 64 * 64 + 9 * 330
    slots = health(without_gpu)["slots"]
    assert slots["base"] == slots["instruct"] == 5_000_000 // each - 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pool-memory", "lots"], "not a size"),
        (["--pool-memory", "4B"], "0.5 MiB for 1 slot, but its share of --pool-memory is 0.0 MiB"),
        slow(["--pool-memory", "1MiB", "--slots", "8"], "2.3 MiB for 8 slots"),
        (["--device", "tpu"], "'tpu'"),
    ],
)
def test_a_setting_that_cannot_work_is_named(base_folder, arguments, message):
    assert message in failed_start(base_folder, "--port", "0", *arguments)


def doctor(command, **environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    return result.returncode, result.stdout + result.stderr


def test_the_doctor_checks_and_times(micro_folder):
    status, report = doctor([LWT, "doctor", micro_folder, "--device", "cpu"])
    assert (status, report.splitlines()[-1]) == (0, "Faults: none.")
    for label in ("linear", "experts", "recurrence", "sample", "whole model"):
        assert float(re.search(rf"^{label} +(\S+)$", report, re.MULTILINE)[1]) < 1e-4
    assert re.findall(r"^(\d+) streams? +[\d,]+ ", report, re.MULTILINE) == ["1", "32", "256"]


@pytest.mark.slow
def test_the_doctor_names_what_is_wrong_and_goes_on(micro_folder):
    command = [sys.executable, "-m", "lwt_engine.doctor", micro_folder]
    status, report = doctor(command, **simulated("kernels:wrong graphs:none"))
    kernels, graphs = report.split("Path: ")[1:]
    assert status == 1
    assert "linear gives wrong results" in kernels
    assert "recurrence gives wrong results" not in kernels
    assert "differ from the reference" in kernels
    assert "FAULT" not in graphs
    assert "256 streams" in graphs


@pytest.mark.slow
def test_the_doctor_fails_on_a_crash_a_missing_gpu_or_a_missing_model(micro_folder):
    command = [LWT, "doctor", micro_folder, "--device", "gpu"]
    for (status, report), expected in (
        (doctor(command, **simulated("kernels:crash")), "was ended by signal 9"),
        (doctor(command, **NO_GPU), "Faults: 1."),
        (doctor([LWT, "doctor", "nowhere"]), "nowhere is not a folder"),
    ):
        assert status == 1
        assert expected in report
