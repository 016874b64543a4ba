"""Reads a `config.json` as the config of its family."""

import json
from pathlib import Path
from typing import Any

import msgspec

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.lwt import LWTConfig
from lwt_engine.shared.configs.mamba2 import Mamba2Config
from lwt_engine.shared.configs.microgpt import MicroGPTConfig
from lwt_engine.shared.files import read_json

CONFIGS: dict[str, type[ModelConfig]] = {
    "lwt": LWTConfig,
    "mamba2": Mamba2Config,
    "microgpt": MicroGPTConfig,
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    keys = read_json(path)
    if "ssm_cfg" in keys:
        raise ModelError(
            f"{path} is of an original Mamba release, which has no tokenizer; "
            "serve its conversion for transformers, whose model_type is mamba2."
        )
    if not isinstance(family := keys.get("model_type"), str) or family not in CONFIGS:
        raise ModelError(
            f"The model_type in {path} is {json.dumps(family)}, "
            f"but only these are served: {', '.join(CONFIGS)}."
        )
    try:
        return msgspec.convert(_plain(keys), CONFIGS[family])
    except msgspec.ValidationError as error:
        raise ModelError(f"Cannot read {path} as a config of {family}: {error}.") from error


def _plain(keys: dict[str, Any]) -> dict[str, Any]:
    """`transformers` writes null for what is unset, and may list several tokens that end a text."""
    plain = {key: value for key, value in keys.items() if value is not None}
    if isinstance(ends := plain.get("eos_token_id"), list) and ends:
        plain["eos_token_id"] = ends[0]
    return plain
