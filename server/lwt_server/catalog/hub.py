"""Fetches what is needed of a Hugging Face repository, the small files first."""

import io
import logging
import sys
from pathlib import Path
from typing import Any

import huggingface_hub

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.read import read_config
from lwt_engine.shared.files import SHARD_INDEX, WEIGHTS_FILE, weight_files
from lwt_server.catalog.lwt import bare_files
from lwt_server.text.tokenizer_config import CONVENTION_FILES

logger = logging.getLogger(__name__)

_TOKENIZER = "tokenizer.json"
_PATIENCE_SECONDS = 15
_PROGRESS_SECONDS = 5
_PROGRESS_LINE = "Downloading {desc}: {n_fmt}B of {total_fmt}B, {rate_fmt}"


def download(repository: str, absence: str) -> Path:
    """`absence` says that there is nothing by this name here, which may be the real fault."""
    try:
        listing = huggingface_hub.HfApi().model_info(repository, timeout=_PATIENCE_SECONDS)
    except Exception as error:  # those of its HTTP client come through as they are
        cached = huggingface_hub.try_to_load_from_cache(repository, _TOKENIZER)
        if not isinstance(cached, str):
            raise ModelError(f"{absence}, and Hugging Face {_explain(error)}.") from error
        logger.info("Using the cached %s: Hugging Face %s.", repository, _explain(error))
        return Path(cached).parent
    return _fetch_model(repository, {file.rfilename for file in listing.siblings or ()})


def _fetch_model(repository: str, names: set[str]) -> Path:
    if "config.json" in names:
        folder = _fetch(repository, "config.json")
        try:
            read_config(folder)
        except ModelError as error:
            raise ModelError(str(error).replace(str(folder), repository)) from error
        weights = [name for name in (WEIGHTS_FILE, SHARD_INDEX) if name in names][:1]
        if not weights:
            raise ModelError(f"{repository} has no {WEIGHTS_FILE}, and a pickle is never loaded.")
    else:
        weights = [name for name in bare_files(names) if "lwt" in (repository + name).lower()]
        if not weights:
            raise ModelError(f"{repository} has neither a config.json nor LWT safetensors files.")
    if _TOKENIZER not in names:
        raise ModelError(f"{repository} has no {_TOKENIZER}.")
    if weights == [SHARD_INDEX]:
        weights = [path.name for path in weight_files(_fetch(repository, SHARD_INDEX))]
    for name in sorted(names & CONVENTION_FILES):
        _fetch(repository, name)
    for name in weights:
        # The library draws its own bar in a terminal, and is silent elsewhere.
        _fetch(repository, name, None if sys.stderr.isatty() else _logged_progress())
    # Last, so that a cache that has it is whole.
    return _fetch(repository, _TOKENIZER)


def _logged_progress() -> type[Any]:
    from huggingface_hub.utils.tqdm import tqdm

    class LoggedProgress(tqdm):
        def __init__(self, **options: Any) -> None:
            options |= {"disable": False, "file": io.StringIO(), "bar_format": _PROGRESS_LINE}
            options |= {"mininterval": _PROGRESS_SECONDS, "miniters": 1}
            super().__init__(**options)  # type: ignore[no-untyped-call]

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            logger.info("%s", str(self))
            return True

    return LoggedProgress


def _fetch(repository: str, name: str, progress: type[Any] | None = None) -> Path:
    """Returns the folder that the file is now in."""
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, tqdm_class=progress)).parent
    except Exception as error:  # as above
        message = f"Cannot download {name} of {repository}: Hugging Face {_explain(error)}."
        raise ModelError(message) from error


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "lets in only those who have accepted its terms and set HF_TOKEN"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "has no such model (a private one needs HF_TOKEN)"
        case errors.OfflineModeIsEnabled():
            return "is not asked while HF_HUB_OFFLINE is set"
        case errors.HfHubHTTPError():
            return f"answered with status {error.response.status_code}"
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"could not be used ({cause})"
