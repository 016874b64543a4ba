"""LWT files as their author publishes them: weights and a tokenizer, with no config."""

import logging
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from lwt_engine.errors import ModelError
from lwt_engine.shared.files import open_tensors, read_json
from lwt_server.catalog.converted import made_once
from lwt_server.errors import describe_exit

logger = logging.getLogger(__name__)

# A process of its own, since it needs torch.
IMPORTER = [sys.executable, "-P", "-m", "lwt_server.importing"]


def bare_files(names: Iterable[str]) -> list[str]:
    """The models among the files of a folder that has no config, SFT first."""
    whole = [
        name for name in names if re.fullmatch(r"(?!.*-of-\d+\.)[^./][^/]*\.safetensors", name)
    ]
    named = [name for name in whole if "lwt" in name.lower()]
    return sorted(named or whole, key=lambda name: ("sft" not in name.lower(), name))


def imported(path: Path, data_dir: Path) -> Path:
    def run_importer(folder: Path) -> None:
        # The usual faults, without the wait for torch.
        with open_tensors(path, "numpy"):
            read_json(tokenizer)
        logger.info("Importing %s, which has no config.json. Later starts skip this.", path)
        status = subprocess.call([*IMPORTER, path, folder])
        if status < 0:
            raise ModelError(f"The import of {path} {describe_exit(status)}.")
        if status:
            raise SystemExit(status)  # It has said why.

    tokenizer = path.with_name("tokenizer.json")
    files = [path, tokenizer] if tokenizer.exists() else [path]
    # The name decides whether the model follows instructions.
    return made_once(data_dir, f"lwt 1 {path.name}", files, run_importer)
