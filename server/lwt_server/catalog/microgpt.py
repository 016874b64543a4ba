"""Converts microgpt's one JSON file to a model folder."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, processors

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.microgpt import MicroGPTConfig
from lwt_engine.shared.files import WEIGHTS_FILE, read_json
from lwt_server.catalog.converted import made_once

BOS = "<|bos|>"
# It knows one name at a time, so a chat's last message is the start of a new one.
_CHAT_TEMPLATE = "{{ bos_token + messages[-1].content | trim }}"


def converted(path: Path, data_dir: Path) -> Path:
    return made_once(data_dir, "microgpt 1", [path], lambda folder: _convert(path, folder))


def _convert(path: Path, folder: Path) -> None:
    keys = read_json(path)
    try:
        if not ("uchars" in keys and isinstance(keys.get("weights"), dict)):
            raise ValueError("it lacks `uchars` or `weights`")
        alphabet = _alphabet(keys["uchars"])
        weights = {name: _matrix(name, rows) for name, rows in keys["weights"].items()}
        config = _config(weights, len(alphabet))
    except ValueError as error:
        raise ModelError(f"Cannot read {path} as a microgpt model: {error}.") from error
    conventions = {"bos_token": BOS, "eos_token": BOS, "chat_template": _CHAT_TEMPLATE}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "model")).mkdir()
        (draft / "config.json").write_bytes(msgspec.json.encode(config))
        (draft / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(weights))
        (draft / "tokenizer.json").write_text(_tokenizer(alphabet).to_str(), "utf-8")
        (draft / "tokenizer_config.json").write_text(json.dumps(conventions))
        draft.rename(folder)


def _alphabet(uchars: Any) -> list[str]:
    alphabet = list(uchars) if isinstance(uchars, str | list) else []
    if not alphabet or not all(
        isinstance(entry, str) and re.fullmatch("[^\ud800-\udfff]", entry) for entry in alphabet
    ):
        raise ValueError("`uchars` is not a string or a list of single characters")
    if len(set(alphabet)) < len(alphabet):
        raise ValueError("`uchars` holds a character twice")
    return alphabet


def _matrix(name: str, rows: Any) -> np.ndarray:
    try:
        rows = msgspec.convert(rows, list[list[float]])
    except msgspec.ValidationError:
        raise ValueError(f"{name} is not a list of rows of numbers") from None
    if len(set(map(len, rows))) > 1:
        raise ValueError(f"the rows of {name} differ in length")
    with np.errstate(over="ignore"):
        matrix = np.array(rows, np.float32)
    if not matrix.size:
        raise ValueError(f"{name} is empty")
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} holds NaN or a value beyond float32's range")
    return matrix


def _config(weights: dict[str, np.ndarray], letters: int) -> MicroGPTConfig:
    def shape(name: str) -> tuple[int, ...]:
        if name not in weights:
            raise ValueError(f"it lacks {name}")
        return weights[name].shape

    dim, window, mlp_dim = shape("wte")[1], shape("wpe")[0], shape("layer0.mlp_fc1")[0]
    layers = len({name.partition(".")[0] for name in weights if re.match(r"layer\d+\.", name)})
    layer = {f"attn_w{role}": (dim, dim) for role in "qkvo"}
    layer |= {"mlp_fc1": (mlp_dim, dim), "mlp_fc2": (dim, mlp_dim)}
    expected = {"wte": (letters + 1, dim), "wpe": (window, dim), "lm_head": (letters + 1, dim)}
    expected |= {f"layer{i}.{role}": size for i in range(layers) for role, size in layer.items()}
    for name, size in expected.items():
        if shape(name) != size:
            raise ValueError(f"{name} has shape {list(shape(name))} and not {list(size)}")
    if extra := weights.keys() - expected.keys():
        raise ValueError(f"it holds {min(extra)}, which microgpt has no place for")
    return MicroGPTConfig(
        model_type="microgpt",
        format=1,
        vocab_size=letters + 1,
        layers=layers,
        bos_token_id=letters,
        eos_token_id=letters,
        dim=dim,
        mlp_dim=mlp_dim,
        window=window,
    )


def _tokenizer(alphabet: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate([*alphabet, BOS])}, []))
    tokenizer.add_special_tokens([BOS])
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, len(alphabet))]
    )
    return tokenizer
