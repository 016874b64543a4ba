"""The models that a server offers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.read import read_config
from lwt_server.catalog.locate import Located, locate
from lwt_server.errors import ApiError
from lwt_server.limits import DEFAULT_CHAT_MAX_TOKENS, DEFAULT_MAX_TOKENS
from lwt_server.text.chat_template import ChatTemplate, text_after_reply
from lwt_server.text.tokenizer_config import read_conventions
from lwt_server.text.vocabulary import Vocabulary

DEFAULT_MODEL = "lwt-nano"


@dataclass(frozen=True)
class ServedModel:
    name: str
    alias: str | None
    index: int
    """Its place in the engine's list."""
    folder: Path
    created: int
    config: ModelConfig
    vocabulary: Vocabulary
    named_tokens: dict[str, str]
    chat_template: ChatTemplate | None
    """Without one, messages become Alpaca sections."""
    sampling: dict[str, Any]
    """Defaults, from its `generation_config.json`."""
    chat_max_tokens: int
    """For a chat completion or a response that states no limit."""


class Catalog:
    def __init__(self, sources: list[str], data_dir: Path) -> None:
        self.models: dict[str, ServedModel] = {}
        for source in sources or [DEFAULT_MODEL]:
            for located in locate(source, data_dir):
                if located.name in self.models:
                    raise ModelError(f"Two models are named {located.name}; rename one of them.")
                self.models[located.name] = _served(located, len(self.models))

    def find(self, name: str | None) -> ServedModel:
        """The first model is the default."""
        if name in self.models:
            return self.models[name]
        for model in self.models.values():
            if name in (None, model.alias):
                return model
        message = f"No such model. This server has: {', '.join(self.models)}."
        raise ApiError(404, message, "model", "model_not_found")


def _served(located: Located, index: int) -> ServedModel:
    name, folder, alias = located
    config = read_config(folder)
    conventions = read_conventions(folder, config)
    named, source = conventions.named_tokens, conventions.chat_template
    if source:
        conventions = replace(conventions, after_reply=text_after_reply(source, named))
    vocabulary = Vocabulary(
        folder / "tokenizer.json", config.vocab_size, config.eos_token_id, conventions
    )
    return ServedModel(
        name=name,
        alias=alias,
        index=index,
        folder=folder,
        created=int((folder / "config.json").stat().st_mtime),
        config=config,
        vocabulary=vocabulary,
        named_tokens=named,
        chat_template=ChatTemplate(source, named, vocabulary) if source else None,
        sampling=conventions.sampling,
        chat_max_tokens=DEFAULT_CHAT_MAX_TOKENS if source else DEFAULT_MAX_TOKENS,
    )
