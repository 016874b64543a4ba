"""compose.yaml, the image's settings and its scripts, run without a Docker engine."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import tomllib
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
import typer
import yaml

from benchmarks.launch import LWT
from lwt_server.cli import app
from tests.helpers.support import complete, eventually

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "docker"
VARIANTS = ["rocm", "cuda", "cpu"]
SERVER_UID = 1000


def instructions(keyword):
    dockerfile = (SCRIPTS / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{keyword} (.*)", dockerfile, re.MULTILINE)


def image_environment():
    return dict(pair.split("=", 1) for line in instructions("ENV") for pair in shlex.split(line))


def service(variant):
    """What compose makes of its files when nothing is set; checked against compose below."""
    text = (ROOT / "compose.yaml").read_text()
    text = re.sub(r"\$\{\w+:\+[^}]*\}", "", re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", text))
    common = yaml.safe_load(text)["services"]["lwt"]
    own = yaml.safe_load((ROOT / common["extends"]["file"]).read_text())["services"][variant]
    return own | common | {"environment": own["environment"] | common["environment"]}


def container_command(variant):
    (entrypoint,) = instructions("ENTRYPOINT")
    return [*json.loads(entrypoint), *service(variant)["command"]]


def container_environment(variant, root):
    """The image's variables and compose's, with their folders moved under `root`."""
    variables = image_environment() | service(variant)["environment"]
    path = [root / "bin", SCRIPTS, Path(LWT).parent, os.environ["PATH"]]
    return {
        name: f"{root}{value}" if value.startswith("/") else value
        for name, value in variables.items()
        if value is not None
    } | {"PATH": os.pathsep.join(map(str, path))}


def stand_in(root, program, script):
    (root / "bin").mkdir(exist_ok=True)
    (root / "bin").chmod(0o755)
    (root / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")
    (root / "bin" / program).chmod(0o755)


def test_every_setting_of_the_server_can_reach_it():
    options = typer.main.get_command(app).commands["serve"].params
    # Compose builds the image without the cluster extra.
    options = [o for o in options if o.name not in ("store", "replicas", "ray_address")]
    for variant in VARIANTS:
        given = image_environment() | service(variant)["environment"]
        assert {name for name in given if name.startswith("LWT_")} == {o.envvar for o in options}


def test_the_file_that_stands_in_for_the_keys_exists_and_holds_none():
    (path,) = re.findall(r"LWT_API_KEYS_FILE:-(.*)\}", (ROOT / "compose.yaml").read_text())
    assert tomllib.loads((ROOT / path).read_text()) == {}


def test_everything_that_is_written_lies_on_a_volume():
    mounted = [volume.split(":")[1] for volume in service("rocm")["volumes"]]
    for name in ("LWT_DATA_DIR", "HOME", "HF_HOME", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"):
        assert any(Path(image_environment()[name]).is_relative_to(folder) for folder in mounted)
    assert f"{image_environment()['LWT_DATA_DIR']}/models" in mounted


def test_the_build_context_holds_what_is_copied():
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied = [source for line in instructions("COPY") for source in line.split()[:-1]]
    assert sorted(copied) == sorted(admitted)
    assert all((ROOT / source).exists() for source in copied)


def test_installing_the_project_cannot_overwrite_rocms_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not any(name.startswith("triton") for name in project["dependencies"])


@pytest.fixture(scope="module")
def compose_config():
    commands = [["docker-compose"], ["docker", "compose"]]
    for command in commands:
        if shutil.which(command[0]):
            version = subprocess.run([*command, "version"], capture_output=True, text=True)
            if version.stdout.startswith("Docker Compose"):  # version 1 spells it otherwise
                break
    else:
        if os.environ.get("REQUIRE_TOOLS"):
            pytest.fail("Docker Compose is not installed")
        pytest.skip("Docker Compose is not installed")

    def config(whole=False, **variables):
        result = subprocess.run(
            [*command, "--env-file", os.devnull, "config", "--format", "json"],
            cwd=ROOT,
            env={"PATH": os.environ["PATH"], "HOME": str(Path.home())} | variables,
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stderr) == (0, "")
        project = json.loads(result.stdout)
        (only_service,) = project["services"].values()
        return project if whole else only_service

    return config


@pytest.mark.parametrize(
    ("variables", "variant", "device", "files", "drivers"),
    [
        ({}, "rocm", "gpu", ["/dev/kfd", "/dev/dri"], []),
        ({"LWT_VARIANT": "cuda"}, "cuda", "gpu", [], ["nvidia"]),
        ({"LWT_VARIANT": "cpu"}, "cpu", "cpu", [], []),
    ],
    ids=VARIANTS,
)
def test_compose_config(compose_config, variables, variant, device, files, drivers):
    config = compose_config(**variables)
    assert config["build"]["args"] == {"VARIANT": variant}
    assert config["environment"]["LWT_DEVICE"] == device
    # The server takes an empty variable of its own as unset. Libraries may not.
    assert all(name.startswith("LWT_") for name, v in config["environment"].items() if v == "")
    assert [file["source"] for file in config.get("devices", [])] == files
    reserved = config.get("deploy", {}).get("resources", {}).get("reservations", {})
    assert [gpu["driver"] for gpu in reserved.get("devices", [])] == drivers
    (port,) = config["ports"]
    assert (port["host_ip"], str(port["target"])) == ("127.0.0.1", image_environment()["LWT_PORT"])
    assert (config["restart"], config["stop_grace_period"]) == ("unless-stopped", "1m0s")
    # The tests below run what compose would.
    assert config["environment"] == service(variant)["environment"]
    assert config["command"] == service(variant)["command"]
    assert not config.get("entrypoint")


def test_compose_config_takes_the_users_choices(compose_config):
    config = compose_config(LWT_MODELS="a b", LWT_MODELS_DIR="/srv/models", LWT_PORT="9000")
    assert config["environment"]["LWT_MODELS"] == "a b"
    (folder,) = [volume for volume in config["volumes"] if volume["type"] == "bind"]
    assert (folder["source"], folder["target"]) == ("/srv/models", "/data/models")
    assert folder["read_only"]
    assert config["ports"][0]["published"] == "9000"
    assert "LWT_PORT" not in config["environment"]


def test_compose_config_mounts_the_file_of_keys(compose_config, tmp_path):
    (file := tmp_path / "keys.toml").touch()
    project = compose_config(whole=True, LWT_API_KEYS_FILE=str(file))
    config = project["services"]["lwt"]
    (secret,) = config["secrets"]
    assert project["secrets"][secret["source"]]["file"] == str(file)
    target = Path("/run/secrets", secret.get("target", secret["source"]))
    assert config["environment"]["LWT_API_KEYS_FILE"] == str(target)


@contextmanager
def started(variant, root, **variables):
    """As with `--user`: a real change of user could lose access to this Python."""
    stand_in(root, "id", "echo 1234")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    compiled = os.environ.get("NUMBA_CACHE_DIR") or Path("~/.cache/lwt/kernels").expanduser()
    variables |= {"LWT_PORT": str(port), "NUMBA_CACHE_DIR": str(compiled)}
    environment = container_environment(variant, root) | variables
    with subprocess.Popen(
        container_command(variant), env=environment, cwd=root, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, environment
        finally:
            process.kill()


def await_line(process, beginning):
    log = ""
    for line in process.stderr:
        if line.startswith(beginning):
            return line
        log += line
    pytest.fail(f"The server ended:\n{log}")


def is_healthy(environment):
    (healthcheck,) = instructions("HEALTHCHECK")
    command = json.loads(healthcheck.partition(" CMD ")[2])
    proxied = environment | {"http_proxy": "http://127.0.0.1:0"}
    return subprocess.run(command, env=proxied).returncode == 0


@pytest.mark.slow
def test_compose_serves_with_no_env_file_and_no_key(tmp_path, client):
    # The address stays compose's own, all interfaces, because access rules would depend on it.
    with started("cpu", tmp_path) as (process, environment):
        await_line(process, "Loading")
        eventually(psutil.Process(process.pid).children)
        engine, *_ = psutil.Process(process.pid).children()
        engine.suspend()
        healthy_while_loading = is_healthy(environment)
        engine.resume()
        await_line(process, "Serving")
        assert (healthy_while_loading, is_healthy(environment)) == (False, True)

        with httpx.Client(base_url=f"http://127.0.0.1:{environment['LWT_PORT']}") as published:
            # The published port need not be the one that the server listens on.
            for host in ("localhost:8000", "127.0.0.1:9000"):
                published.headers["Host"] = host
                reply = complete(published, prompt="What is the capital of France?", temperature=0)
                assert "Paris" in reply["choices"][0]["text"]

            # Whatever a server on loopback refuses from a browser, this one must refuse too.
            for foreign in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
                request = {"json": {"prompt": "a", "max_tokens": 1}, "headers": foreign}
                on_loopback = client.post("/v1/completions", **request).status_code
                assert published.post("/v1/completions", **request).status_code == on_loopback

        process.terminate()
        process.wait(timeout=10)
        assert not engine.is_running()


@pytest.mark.slow
def test_compose_does_not_fall_back_to_the_cpu(tmp_path):
    hidden = {"HIP_VISIBLE_DEVICES": "-1", "CUDA_VISIBLE_DEVICES": "-1"}
    with started("rocm", tmp_path, **hidden) as (process, _):
        outcome = await_line(process, ("Error:", "Serving"))
        assert re.match("Error: .*GPU", outcome)
        assert process.wait(timeout=10) != 0


@pytest.mark.parametrize(("given", "seen"), [(None, "absent"), ("", "absent"), ("11.0.0",) * 2])
def test_an_empty_gfx_override_is_removed(tmp_path, given, seen):
    stand_in(tmp_path, "id", "echo 1234")
    stand_in(tmp_path, "lwt", 'printf %s "${HSA_OVERRIDE_GFX_VERSION-absent}"')
    environment = container_environment("rocm", tmp_path)
    if given is not None:
        environment["HSA_OVERRIDE_GFX_VERSION"] = given
    assert subprocess.check_output(container_command("rocm"), env=environment, text=True) == seen


# In place of `lwt`: its process's status, in the format of /proc, and the devices it can open.
REPORT = """
cat /proc/$$/status
printf 'Arguments:'; printf ' <%s>' "$@"; echo
echo Opened: $(for file in $(find /dev -type c | sort); do true <>$file && echo $file; done)
"""


@pytest.fixture
def container_root():
    """Not `tmp_path`, which other users cannot enter."""
    probe = "unshare --mount sh -c 'mount -t tmpfs none /dev && mknod /dev/kfd c 1 3'"
    if subprocess.run(probe, shell=True, capture_output=True).returncode != 0:
        pytest.skip("stand-in devices need root and a mount namespace")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        root.chmod(0o755)
        stand_in(root, "lwt", REPORT)
        shutil.copy(SCRIPTS / "lwt-entrypoint", root / "bin")
        (root / "bin" / "lwt-entrypoint").chmod(0o755)
        yield root


def run_entrypoint(root, devices=(), setup="", identity="--clear-groups"):
    """In a private /dev that holds only `devices`, each of them really /dev/null."""
    script = ["mount -t tmpfs -o mode=755 none /dev", "mkdir -m 755 /dev/dri", setup]
    for name, group, mode in devices:
        script += [f"mknod -m {mode} /dev/{name} c 1 3", f"chgrp {group} /dev/{name}"]
    script.append(f"exec setpriv {identity} lwt-entrypoint serve 'two words'")
    return subprocess.run(
        ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", "\n".join(script)],
        env=container_environment("rocm", root),
        cwd=root,
        capture_output=True,
        text=True,
    )


def status_of(result):
    assert result.returncode == 0, result.stderr
    fields = (line.partition(":") for line in result.stdout.splitlines())
    return {name: " ".join(value.split()) for name, _, value in fields}


def test_the_entrypoint_becomes_the_server_without_root(container_root):
    status = status_of(run_entrypoint(container_root))
    assert status["Uid"].split() == status["Gid"].split() == [str(SERVER_UID)] * 4
    assert status["Groups"] == str(SERVER_UID)
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
    assert status["Pid"] == "1"  # so signals reach it
    assert status["Arguments"] == "<serve> <two words>"
    assert any(f"useradd --uid {SERVER_UID} " in step for step in instructions("RUN"))


@pytest.mark.parametrize(
    ("devices", "groups"),
    [
        ([("dri/card0", 44, 660), ("dri/renderD128", 992, 660), ("kfd", 992, 660)], "44 992 1000"),
        ([("dri/renderD128", 0, 660), ("kfd", 0, 660)], "0 1000"),
        ([("nvidia0", 0, 666), ("nvidiactl", 0, 666)], "1000"),
        ([("nvidia0", 485, 660), ("nvidiactl", 485, 660)], "485 1000"),
    ],
    ids=["amd", "root's group", "open to all", "nvidia"],
)
def test_the_entrypoint_joins_the_groups_that_open_the_gpu(container_root, devices, groups):
    status = status_of(run_entrypoint(container_root, [*devices, ("not-a-gpu", 6, 660)]))
    assert status["Groups"] == groups
    assert status["Opened"].split() == [f"/dev/{name}" for name, _, _ in devices]


def test_the_entrypoint_keeps_added_groups_but_not_roots(container_root):
    status = status_of(run_entrypoint(container_root, identity="--groups 0,77"))
    assert status["Groups"] == "77 1000"


def test_the_entrypoint_takes_over_the_volumes_but_not_the_models(container_root):
    model, kernel = container_root / "data/models/mine", container_root / "cache/triton/kernel"
    outside = container_root / "outside"
    for folder in (model, kernel, outside):
        folder.mkdir(parents=True)
    (kernel / "link").symlink_to(outside)
    status_of(run_entrypoint(container_root, setup="mount --bind -o ro data/models data/models"))
    assert {path.stat().st_uid for path in (model.parents[1], kernel)} == {SERVER_UID}
    assert {path.stat().st_uid for path in (model, model.parent, outside)} == {0}


def test_the_server_can_read_a_file_of_keys_that_is_private_on_the_host(container_root):
    (file := container_root / "keys.toml").write_text("ann = 'key'")
    file.chmod(0o600)
    stand_in(
        container_root, "lwt", 'stat -c "%a %u" "$LWT_API_KEYS_FILE"; cat "$LWT_API_KEYS_FILE"'
    )
    setup = f"mkdir -m 1777 /dev/shm; export LWT_API_KEYS_FILE={file}"
    assert run_entrypoint(container_root, setup=setup).stdout == f"600 {SERVER_UID}\nann = 'key'"
    assert file.stat().st_uid == 0


def test_a_chosen_user_is_kept_if_it_can_write_to_the_volumes(container_root):
    as_chosen = {"identity": "--reuid 1234 --regid 1234 --groups 992"}
    setup = "install -d -m 1777 data cache"
    status = status_of(run_entrypoint(container_root, [("kfd", 992, 660)], setup, **as_chosen))
    assert (status["Uid"].split()[0], status["Opened"]) == ("1234", "/dev/kfd")
    refused = run_entrypoint(container_root, setup="install -d cache/triton", **as_chosen)
    assert refused.returncode == 1
    assert f"user 1234 cannot write to {container_root}/cache/triton" in refused.stderr
