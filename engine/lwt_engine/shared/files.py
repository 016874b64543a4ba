"""Reads a model's files, and says in one sentence what is wrong with one."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from lwt_engine.errors import ModelError

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
_PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
_SIGNATURES = {
    b"version https://git-lfs": "is a Git LFS pointer and not the file itself; run `git lfs pull`",
    b"<!doctype html": "is a web page and not the file itself; download it again",
    b"PK\x03\x04": "is a zip archive or a pickle, which is never loaded; use safetensors",
    b"\x80\x02\x8a\x0al\xfc": "is a pickle, which is never loaded; use safetensors",
    b"GGUF": "is a GGUF file, which cannot be served; use the safetensors that it was made from",
}


def read_text(path: Path) -> str:
    try:
        _refuse_impostor(path)
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise _unreadable(path, error) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path), object_hook=_tagged_float)
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is cut short or is not JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ModelError(f"{path} does not hold a JSON object.")
    return value


def open_tensors(path: Path, framework: str = "pt") -> Any:
    """A safetensors file, to be used in a `with`."""
    try:
        _refuse_impostor(path)
        return safe_open(path, framework=framework)
    except OSError as error:
        raise _unreadable(path, error) from error
    except SafetensorError as error:
        raise ModelError(f"{path} is cut short or is not a safetensors file: {error}.") from error


def weight_files(folder: Path) -> list[Path]:
    """A folder's one file of weights, or its shards."""
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if (index := folder / SHARD_INDEX).exists():
        homes = read_json(index).get("weight_map")
        names = {str(name) for name in homes.values()} if isinstance(homes, dict) else set()
        if not names or any(Path(name).name != name for name in names):
            raise ModelError(f"{index} has no weight_map of the files beside it.")
        return [folder / name for name in sorted(names)]
    if pickles := sorted(path for path in folder.iterdir() if path.suffix in _PICKLES):
        raise ModelError(f"{pickles[0]} is a pickle, which is never loaded; use safetensors.")
    raise ModelError(f"{folder / WEIGHTS_FILE} is missing.")


def _tagged_float(keys: dict[str, Any]) -> Any:
    """How `transformers` spells infinity."""
    return float(keys["__float__"]) if keys.keys() == {"__float__"} else keys


def _refuse_impostor(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64).lower()
    for signature, verdict in _SIGNATURES.items():
        if start.startswith(signature.lower()):
            raise ModelError(f"{path} {verdict}.")


def _unreadable(path: Path, error: Exception) -> ModelError:
    if isinstance(error, FileNotFoundError):
        return ModelError(f"{path} is missing.")
    return ModelError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
