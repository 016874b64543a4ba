"""Reads a `config.json` as the config of its family."""

import json
from pathlib import Path

import msgspec

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.base import Keys, ModelConfig
from lwt_engine.shared.configs.granite import GraniteConfig
from lwt_engine.shared.configs.lfm2 import Lfm2Config
from lwt_engine.shared.configs.llama import LlamaConfig
from lwt_engine.shared.configs.lwt import LWTConfig
from lwt_engine.shared.configs.mamba2 import Mamba2Config
from lwt_engine.shared.configs.microgpt import MicroGPTConfig
from lwt_engine.shared.configs.nemotron_h import NemotronHConfig
from lwt_engine.shared.configs.qwen3_5 import Qwen35Config
from lwt_engine.shared.files import read_json

CONFIGS: dict[str, type[ModelConfig]] = {
    "lwt": LWTConfig,
    "mamba2": Mamba2Config,
    "microgpt": MicroGPTConfig,
    "llama": LlamaConfig,
    "qwen3_5": Qwen35Config,
    "qwen3_5_text": Qwen35Config,
    "lfm2": Lfm2Config,
    "granitemoehybrid": GraniteConfig,
    "nemotron_h": NemotronHConfig,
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
        return msgspec.convert(CONFIGS[family].standardize(_plain(keys)), CONFIGS[family])
    except (msgspec.ValidationError, ValueError) as error:
        raise ModelError(f"Cannot read {path} as a config of {family}: {error}.") from error


def _plain(keys: Keys) -> Keys:
    """`transformers` writes null for what is unset, and may list several tokens that end a text."""
    plain = {
        key: _plain(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in keys.items()
        if value is not None
    }
    if isinstance(ends := plain.get("eos_token_id"), list) and ends:
        plain["eos_token_id"] = ends[0]
    return plain
