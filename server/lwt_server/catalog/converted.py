"""Folders made from models in other formats, kept under the data folder."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def made_once(data_dir: Path, recipe: str, files: list[Path], make: Callable[[Path], None]) -> Path:
    """`recipe` names all that counts beside the files' content. `make` must be atomic."""
    key = hashlib.sha256(recipe.encode(errors="replace"))
    for path in files:
        with path.open("rb") as file:
            key.update(hashlib.file_digest(file, "sha256").digest())
    folder = data_dir / "converted" / key.hexdigest()[:32]
    if not folder.exists():
        # The data folder may be made here, and the sessions in it are private.
        data_dir.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                make(folder)
    return folder
