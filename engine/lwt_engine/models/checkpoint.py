"""Reads and writes the weights of a model folder."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from lwt_engine.errors import ModelError
from lwt_engine.models.base import Model
from lwt_engine.models.families import FAMILIES
from lwt_engine.ops.interface import Matrix, Ops
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.files import WEIGHTS_FILE, open_tensors, weight_files

_NOT_IN_THE_STATE = ("bos_token_id", "eos_token_id", "template", "sampling")
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def load_model(folder: Path, ops: Ops[Matrix]) -> Model[ModelConfig, Matrix]:
    """Load one tensor at a time, so the file's copy and the back end's never coexist whole."""
    config, paths = read_config(folder), weight_files(folder)
    family = FAMILIES[config.model_type]
    limit = family.matrix_type or torch.float16

    def read_tensor(name: str) -> Tensor:
        path = homes[stored[name]]
        tensor: Tensor = files[path].get_tensor(stored[name])
        if tensor.shape != shapes[name]:
            raise ModelError(
                f"{name} in {path} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shapes[name])}."
            )
        check_floats(f"{name} in {path}", tensor, limit)
        # A copy, or the model would keep the file mapped and change when the file does.
        return tensor.clone()

    with ExitStack() as stack:
        files = {path: stack.enter_context(open_tensors(path)) for path in paths}
        homes = {name: path for path in paths for name in files[path].keys()}  # noqa: SIM118
        config, stored = family.stored_names(config, homes)
        shapes = family.tensor_shapes(config)
        if missing := shapes.keys() - stored.keys():
            where = paths[0] if len(paths) == 1 else folder
            raise ModelError(f"{where} lacks the tensor {min(missing)}.")
        if extra := stored.keys() - shapes.keys():
            name = stored[min(extra)]
            raise ModelError(f"{homes[name]} holds {name}, which config.json has no place for.")
        return family(config, read_tensor, ops)


def check_floats(label: str, tensor: Tensor, limit: torch.dtype) -> None:
    if tensor.dtype not in _FLOAT_TYPES:
        raise ModelError(f"{label} is {tensor.dtype}, not a float of 16 bits or more.")
    if not all(extreme.to(limit).isfinite() for extreme in tensor.aminmax()):
        raise ModelError(f"{label} holds NaN or a value beyond {_name(limit)}'s range.")


def fingerprint(folder: Path, weight_format: torch.dtype = torch.float16) -> str:
    """Of all that a state depends on. Stores and exports hold it, so it must stay as it is.

    A key at its default is left out, so that a new key changes no model's fingerprint.
    """
    config = read_config(folder)
    wiring = {
        key.name: getattr(config, key.name)
        for key in msgspec.structs.fields(config)
        if key.name not in _NOT_IN_THE_STATE and getattr(config, key.name) != key.default
    }
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    precision = _name(FAMILIES[config.model_type].matrix_type or weight_format)
    digest.update(msgspec.json.encode(wiring | {"precision": precision}, order="sorted"))
    return digest.hexdigest()


def save_model(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Write the config and the weights, as they are served. The tokenizer is the caller's."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_bytes(msgspec.json.format(msgspec.json.encode(config)) + b"\n")
    dtype = FAMILIES[config.model_type].matrix_type or torch.float16
    rounded = {name: weight.detach().to(dtype).contiguous() for name, weight in weights.items()}
    (folder / WEIGHTS_FILE).write_bytes(save(rounded))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
