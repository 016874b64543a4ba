"""Tells a folder, a file, an embedded name and a Hugging Face id apart."""

import os.path
import re
from pathlib import Path
from typing import NamedTuple

from lwt_engine.errors import ModelError
from lwt_engine.shared.files import WEIGHTS_FILE, weight_files
from lwt_server.catalog import hub, lwt, microgpt

EMBEDDED = Path(__file__).parent.parent / "embedded"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = ".safetensors", ".json", ".gguf"


class Located(NamedTuple):
    name: str
    folder: Path
    alias: str | None = None
    """The folder or repository that it came from, if it is the first model there."""


def locate(source: str, data_dir: Path) -> list[Located]:
    data_dir = data_dir.expanduser().absolute()
    stored = data_dir / "models"
    try:
        for place in (Path(os.path.expanduser(source)), stored / source, EMBEDDED / source):  # noqa: PTH111
            # Not `resolve`: a link's own name is the one its owner chose.
            path = Path(os.path.normpath(place.absolute()))
            if path.is_dir():
                return _in_folder(path, path.name, data_dir)
            if path.is_file():
                return [_of_file(path, data_dir)]
        absence = f"{source} is not a folder, a file, a model in {stored} or an embedded model"
        if not _could_be_on_the_hub(source):
            raise ModelError(f"{absence}.")
        return _in_folder(hub.download(source, absence), source, data_dir)
    except OSError as error:
        raise ModelError(f"Cannot load {source}: {error}.") from error


def _could_be_on_the_hub(source: str) -> bool:
    """A slip inside a folder that exists is not worth sending to another machine."""
    is_path = Path(source).parent.is_dir() or source.endswith(_FILE_SUFFIXES)
    return bool(_HUB_ID.fullmatch(source)) and not is_path


def _in_folder(folder: Path, name: str, data_dir: Path) -> list[Located]:
    names = [path.name for path in folder.iterdir()]
    if "config.json" in names:
        return [Located(name, folder)]
    # That name belongs to a folder that has lost its config.
    if bare := lwt.bare_files(set(names) - {WEIGHTS_FILE}):
        first, *others = (_of_file(folder / file, data_dir) for file in bare)
        return [first._replace(alias=name), *others]
    documents = [file for file in names if file.endswith(".json")]
    if len(documents) == 1 and "tokenizer.json" not in documents:
        return [Located(name, microgpt.converted(folder / documents[0], data_dir))]
    # Pickles are the better explanation, if it holds any.
    weight_files(folder)
    raise ModelError(
        f"{folder / 'config.json'} is missing; to import bare LWT weights, name their file."
    )


def _of_file(path: Path, data_dir: Path) -> Located:
    folder = path.parent
    is_part = re.fullmatch(r"config\.json|model(-\d+-of-\d+)?\.safetensors.*", path.name)
    if is_part and (folder / "config.json").exists():
        return Located(folder.name, folder)
    convert = microgpt.converted if path.suffix == ".json" else lwt.imported
    return Located(path.stem, convert(path, data_dir))
