"""The models that a server offers."""

import os.path
from dataclasses import dataclass
from pathlib import Path

from lwt_engine.config import ModelConfig, read_config
from lwt_engine.errors import ModelError
from lwt_engine.grammars import Grammars
from lwt_server.errors import ApiError
from lwt_server.vocabulary import Vocabulary

EMBEDDED = Path(__file__).parent / "embedded"
DEFAULT_MODEL = "lwt-nano"


@dataclass(frozen=True)
class ServedModel:
    name: str
    index: int
    """Its place in the engine's list."""
    folder: Path
    created: int
    config: ModelConfig
    vocabulary: Vocabulary
    grammars: Grammars


class Catalog:
    def __init__(self, sources: list[str], data_dir: Path) -> None:
        self.models: dict[str, ServedModel] = {}
        for index, source in enumerate(sources or [DEFAULT_MODEL]):
            folder = locate(source, data_dir)
            if folder.name in self.models:
                raise ModelError(f"Two models are named {folder.name}; rename one's folder.")
            config = read_config(folder)
            vocabulary = Vocabulary(
                folder / "tokenizer.json", config.vocab_size, config.eos_token_id
            )
            created = int((folder / "config.json").stat().st_mtime)
            self.models[folder.name] = ServedModel(
                folder.name, index, folder, created, config, vocabulary, Grammars(folder, config)
            )

    def find(self, name: str | None) -> ServedModel:
        """The first model is the default."""
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            message = f"No such model. This server has: {', '.join(self.models)}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[name]


def locate(source: str, data_dir: Path) -> Path:
    stored = data_dir.expanduser() / "models"
    for folder in (Path(source).expanduser(), stored / source, EMBEDDED / source):
        if folder.is_dir():
            # Not `resolve`: a link's own name is the one its owner chose.
            return Path(os.path.normpath(folder.absolute()))
    raise ModelError(f"{source} is not a folder, a model in {stored} or an embedded model.")
