"""Finding a model: folders, files, and a mock of Hugging Face on loopback."""

import hashlib
import json
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import enable_progress_bars
from safetensors.torch import load_file, save

from lwt_engine.errors import ModelError
from lwt_engine.models.checkpoint import load_model
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.shared.files import SHARD_INDEX
from lwt_server.catalog import lwt
from lwt_server.catalog.catalog import Catalog
from lwt_server.catalog.locate import locate
from tests.helpers.families import TINY_CONFIGS, write_tiny
from tests.helpers.support import failed_start

COMMIT = "c" * 40
POINTER = b"version https://git-lfs.github.com/spec/v1\n"
PUBLISHED = "lwt-80m-base.safetensors", "lwt-80m-sft.safetensors"


class MockHub(BaseHTTPRequestHandler):
    """Has one repository, `some/model`, of the server's `files`."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path, files = urlsplit(self.path).path, self.server.files
        name, status, body = path.rpartition("/")[2], 200, b""
        if path == "/api/models/some/model":
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith("/some/model/resolve/") and name in files:
            body = files[name]
        else:
            status = 404
        self.server.asked.append(name)
        self.send_response(self.server.outage or status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHub) as server:
        server.files, server.asked, server.outage = {}, [], None
        url, cache = f"http://127.0.0.1:{server.server_port}", str(tmp_path / "hub")
        # The variables are for other processes; this one has read them already.
        for name, value in (("HF_ENDPOINT", url), ("HF_HOME", cache), ("HF_HUB_OFFLINE", "0")):
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def imports(base_folder, tmp_path, monkeypatch):
    """Stands in for the importer, and lists the names of the files that it was given."""
    record = tmp_path / "imports"
    record.touch()
    script = (
        "import os, shutil, sys; _, file, out = sys.argv;"
        f"print(os.path.basename(file), file=open({str(record)!r}, 'a'), flush=True);"
        f"os.rename(shutil.copytree({str(base_folder)!r}, out + '.part'), out)"
    )
    monkeypatch.setattr(lwt, "IMPORTER", [sys.executable, "-c", script])
    return lambda: record.read_text().split()


@pytest.fixture
def published(base_folder, tmp_path):
    (folder := tmp_path / "LWT-80M").mkdir()
    shutil.copy(base_folder / "tokenizer.json", folder)
    for name in PUBLISHED:
        shutil.copy(base_folder / "model.safetensors", folder / name)
    return folder


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_folders_own_file_means_the_folder(base_folder, tmp_path, name):
    assert locate(str(base_folder / name), tmp_path) == [("base", base_folder, None)]


@pytest.mark.parametrize("source", ["nowhere", "./a/b", "/a/b", "a/b/c", "a/b.json", "here/typo"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, source):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=r"is not a folder, .* or an embedded model\.$"):
        locate(source, tmp_path)
    assert not hub.asked


def test_published_files_are_served_sft_first_and_imported_once(published, imports, tmp_path):
    with ThreadPoolExecutor() as servers:
        catalogs = list(servers.map(lambda _: Catalog([str(published)], tmp_path), range(3)))
    assert [list(catalog.models) for catalog in catalogs] == [["lwt-80m-sft", "lwt-80m-base"]] * 3
    assert locate(str(published / PUBLISHED[0]), tmp_path)[0].name == "lwt-80m-base"
    assert sorted(imports()) == list(PUBLISHED)
    with (published / "tokenizer.json").open("a") as tokenizer:
        tokenizer.write(" ")
    locate(str(published / PUBLISHED[0]), tmp_path)
    assert len(imports()) == 3


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (PUBLISHED[1], lambda data: data[:-9], "sft.safetensors is cut short"),
        (PUBLISHED[1], lambda _: POINTER, "sft.safetensors is a Git LFS pointer"),
        (PUBLISHED[1], lambda _: b"PK\x03\x04", "pickle, which is never loaded"),
        ("tokenizer.json", lambda _: POINTER, "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
    ],
)
def test_a_spoiled_file_is_named_before_any_import(published, imports, name, spoil, message):
    path = published / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(ModelError, match=message):
        locate(str(published), published.parent)
    assert not imports()


def test_a_refused_import_ends_the_start(published, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(lwt, "IMPORTER", [sys.executable, "-c", "exit('Error: no.')"])
    with pytest.raises(SystemExit, match="1"):
        locate(str(published), tmp_path)
    assert capfd.readouterr().err.endswith("Error: no.\n")


def test_a_repository_is_fetched_sparingly_and_then_served_offline(hub, family_folder, tmp_path):
    needed = files_of(family_folder / "chatml")
    needed["model-1-of-1.safetensors"] = needed.pop("model.safetensors")
    needed["model.safetensors.index.json"] = b'{"weight_map": {"a": "model-1-of-1.safetensors"}}'
    hub.files = needed | {"consolidated.safetensors": b"x", "pytorch_model.bin": b"x"}
    model = Catalog(["some/model"], tmp_path).find("some/model")
    assert (model.name, files_of(model.folder)) == ("some/model", needed)
    hub.outage = 503
    assert locate("some/model", tmp_path)[0].folder == model.folder


def test_qwen_is_served_as_it_is_published(hub, tmp_path, caplog):
    folder = write_tiny(tmp_path / "qwen", "qwen3_5", "{{ messages[0].content }}")
    shard = "model.safetensors-00001-of-00001.safetensors"
    unused = {name: torch.zeros(2) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")}
    weights = load_file(folder / "model.safetensors") | unused
    needed = files_of(folder) | {
        shard: save(weights),
        SHARD_INDEX: json.dumps({"weight_map": dict.fromkeys(weights, shard)}).encode(),
        "tokenizer_config.json": '{"eos_token": "Ġaaab"}'.encode(),
    }
    del needed["model.safetensors"]
    hub.files = needed | {"vocab.json": b"x", "preprocessor_config.json": b"x"}
    # `transformers` turns them off with its own.
    enable_progress_bars()
    with caplog.at_level("INFO", "lwt_server"):
        model = Catalog(["some/model"], tmp_path).find(None)
    assert files_of(model.folder) == needed
    assert model.vocabulary.ends == {0, 258}
    assert load_model(model.folder, ReferenceOps()).config == TINY_CONFIGS["qwen3_5"]
    assert locate(str(model.folder / shard), tmp_path)[0].folder == model.folder
    progress = [line for line in caplog.messages if line.startswith("Downloading")]
    assert re.search(r": 0\.00B of \S+kB", progress[0])
    assert re.search(r": (\S+kB) of \1", progress[-1])


def test_a_repository_of_published_files_answers_to_its_id(hub, published, imports, tmp_path):
    hub.files = files_of(published) | {"optimizer.safetensors": b"x"}
    catalog = Catalog(["some/model"], tmp_path)
    assert list(catalog.models) == ["lwt-80m-sft", "lwt-80m-base"]
    assert catalog.find("some/model").name == "lwt-80m-sft"
    assert sorted(imports()) == list(PUBLISHED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config.json": b'{"model_type": "gpt2"}'}, 'in some/model/config.json is "gpt2"'),
        (
            {"config.json": b'{"model_type": "llama", "rope_scaling": {"type": "yarn"}}'},
            'some/model/config.json .* "yarn"',
        ),
        ({"config.json": None}, "neither a config.json nor LWT"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"model.safetensors": None}, "a pickle is never loaded"),
    ],
)
def test_a_repository_is_refused_before_its_weights(hub, base_folder, tmp_path, change, message):
    files = files_of(base_folder) | {"pytorch_model.bin": b"x"} | change
    hub.files = {name: data for name, data in files.items() if data}
    with pytest.raises(ModelError, match=message):
        locate("some/model", tmp_path)
    assert not {"model.safetensors", "pytorch_model.bin"} & set(hub.asked)


def test_an_unknown_id_gets_one_sentence_that_names_both_readings(tmp_path):
    (line,) = failed_start("no/such", "--data-dir", tmp_path).splitlines()
    assert line.startswith("Error: no/such is not a folder")
    assert "Hugging Face has no such model" in line
