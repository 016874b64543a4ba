"""Reads and writes the weights of a model folder."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save
from torch import Tensor

from lwt_engine.errors import ModelError
from lwt_engine.models.base import Model
from lwt_engine.models.digests import digest_of
from lwt_engine.models.families import FAMILIES, parameter_count
from lwt_engine.ops.interface import Matrix, Ops
from lwt_engine.ops.quantization import BLOCK
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.files import WEIGHTS_FILE, open_tensors, weight_files
from lwt_engine.shared.progress import Progress

_NOT_IN_THE_STATE = ("bos_token_id", "eos_token_id", "template", "sampling")
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Checkpoint:
    """A folder's tensors by the names that its family uses, checked against its config."""

    def __init__(self, folder: Path) -> None:
        config, paths = read_config(folder), weight_files(folder)
        self.family = FAMILIES[config.model_type]
        self._homes: dict[str, Path] = {}
        for path in paths:
            with open_tensors(path) as file:
                self._homes |= dict.fromkeys(file.keys(), path)
        self.config, self._stored = self.family.stored_names(config, self._homes)
        self.shapes = self.family.tensor_shapes(self.config)
        if missing := self.shapes.keys() - self._stored.keys():
            where = paths[0] if len(paths) == 1 else folder
            raise ModelError(f"{where} lacks the tensor {min(missing)}.")
        if extra := self._stored.keys() - self.shapes.keys():
            name = self._stored[min(extra)]
            home = self._homes[name]
            raise ModelError(f"{home} holds {name}, which config.json has no place for.")

    def read(self, name: str) -> Tensor:
        """A view of the file, with a mapping of its own that goes when the tensor does."""
        path, shape = self._homes[self._stored[name]], self.shapes[name]
        with open_tensors(path) as file:
            tensor: Tensor = file.get_tensor(self._stored[name])
        if tensor.shape != shape:
            raise ModelError(
                f"{name} in {path} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        check_floats(f"{name} in {path}", tensor, self.served_type(name, torch.float16))
        return tensor

    def served_type(self, name: str, weight_format: torch.dtype) -> torch.dtype:
        if self.family.is_matrix(name, self.shapes[name]):
            return self.family.matrix_type or weight_format
        return torch.float32


def load_model(folder: Path, ops: Ops[Matrix]) -> Model[ModelConfig, Matrix]:
    """Load one tensor at a time, so the file's copy and the back end's never coexist whole."""
    checkpoint = Checkpoint(folder)
    progress = Progress("Loading the weights", parameter_count(checkpoint.config))

    def read_tensor(name: str) -> Tensor:
        tensor = checkpoint.read(name)
        progress.advance(tensor.numel())
        return tensor

    return checkpoint.family(checkpoint.config, read_tensor, ops)


def weight_bytes(folder: Path, weight_format: torch.dtype = torch.float16) -> int:
    """The memory that the loaded weights will take, but for padding. It reads only headers."""
    checkpoint, total = Checkpoint(folder), 0
    for name, (*outputs, inputs) in checkpoint.shapes.items():
        dtype = checkpoint.served_type(name, weight_format)
        row = inputs * dtype.itemsize
        if dtype == torch.int8:
            row = math.ceil(inputs / BLOCK) * (BLOCK + torch.float16.itemsize)
        total += math.prod(outputs) * row
    return total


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
    if config.kv:
        wiring["kv"] = config.kv
    precision = _name(FAMILIES[config.model_type].matrix_type or weight_format)
    described = msgspec.json.encode(wiring | {"precision": precision}, order="sorted")
    return digest_of(weight_files(folder), described)


def save_model(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Write the config and the weights, as they are served. The tokenizer is the caller's."""
    save_config(folder, config)
    dtype = FAMILIES[config.model_type].matrix_type or torch.float16
    rounded = {name: weight.detach().to(dtype).contiguous() for name, weight in weights.items()}
    (folder / WEIGHTS_FILE).write_bytes(save(rounded))


def save_config(folder: Path, config: ModelConfig) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config.published(), indent=2) + "\n")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
