"""The models that a server offers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.configs.read import read_config
from lwt_server.catalog.locate import Located, locate
from lwt_server.errors import ApiError
from lwt_server.limits import DEFAULT_MAX_TOKENS
from lwt_server.options import DEFAULT_CHAT_MAX_TOKENS, Options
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
    def __init__(
        self,
        sources: list[str],
        data_dir: Path,
        *,
        first_name: str | None = None,
        first_template: str | None = None,
        chat_max_tokens: int = DEFAULT_CHAT_MAX_TOKENS,
    ) -> None:
        self.models: dict[str, ServedModel] = {}
        for source in sources or [DEFAULT_MODEL]:
            for located in locate(source, data_dir):
                template = None if self.models else first_template
                model = _served(located, len(self.models), template, chat_max_tokens)
                if first_name and not self.models:
                    model = replace(model, name=first_name, alias=model.name)
                if model.name in self.models:
                    raise ModelError(f"Two models are named {model.name}; rename one of them.")
                self.models[model.name] = model

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(
            options.models or [],
            options.data_dir,
            first_name=options.served_model_name,
            first_template=options.chat_template,
            chat_max_tokens=options.max_tokens,
        )

    def find(self, name: str | None) -> ServedModel:
        """The first model is the default."""
        if name in self.models:
            return self.models[name]
        for model in self.models.values():
            if name in (None, model.alias):
                return model
        message = f"No such model. This server has: {', '.join(self.models)}."
        raise ApiError(404, message, "model", "model_not_found")


def _served(
    located: Located, index: int, template: str | None, chat_max_tokens: int
) -> ServedModel:
    name, folder, alias = located
    config = read_config(folder)
    conventions = read_conventions(folder, config)
    named, source = conventions.named_tokens, template or conventions.chat_template
    if source:
        conventions = replace(
            conventions, chat_template=source, after_reply=text_after_reply(source, named)
        )
    vocabulary = Vocabulary(
        folder / "tokenizer.json", config.vocab_size, config.eos_token_id, conventions
    )
    after_reply = conventions.after_reply
    chat_template = ChatTemplate(source, named, vocabulary, after_reply) if source else None
    return ServedModel(
        name=name,
        alias=alias,
        index=index,
        folder=folder,
        created=int((folder / "config.json").stat().st_mtime),
        config=config,
        vocabulary=vocabulary,
        named_tokens=named,
        chat_template=chat_template,
        sampling=conventions.sampling,
        chat_max_tokens=chat_max_tokens if source else DEFAULT_MAX_TOKENS,
    )
