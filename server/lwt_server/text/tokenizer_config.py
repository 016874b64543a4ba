"""What `transformers` keeps beside a tokenizer: named tokens, ends of turns, a chat template."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert
from msgspec.structs import asdict

from lwt_engine.errors import ModelError
from lwt_engine.shared.configs.base import ModelConfig
from lwt_engine.shared.files import read_json, read_text

_TOKENIZER_FILES = "special_tokens_map.json", "tokenizer_config.json"
_GENERATION_FILE, _TEMPLATE_FILE = "generation_config.json", "chat_template.jinja"
CONVENTION_FILES = {*_TOKENIZER_FILES, _GENERATION_FILE, _TEMPLATE_FILE}


@dataclass(frozen=True)
class Conventions:
    named_tokens: dict[str, str] = field(default_factory=dict)
    """Such as `bos_token`, by the names that templates know."""
    other_special_tokens: tuple[str, ...] = ()
    end_ids: frozenset[int] = frozenset()
    chat_template: str | None = None
    may_open_texts: bool = False
    """Whether a text gets the tokens that its tokenizer would put before it."""
    after_reply: str = ""
    """What the chat template puts after a reply."""
    sampling: dict[str, Any] = field(default_factory=dict)
    """Defaults, by the names of `Sampling`."""


NO_CONVENTIONS = Conventions()


def read_conventions(folder: Path, config: ModelConfig) -> Conventions:
    if config.model_type == "lwt":
        # Its config.json says all there is, whatever other tools have left beside it.
        return NO_CONVENTIONS

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    keys = {key: value for name in _TOKENIZER_FILES for key, value in optional(name).items()}
    named = {key: text for key in keys if key.endswith("_token") and (text := _text(keys[key]))}
    listed = _many(keys.get("additional_special_tokens")) + _many(keys.get("extra_special_tokens"))
    model_keys = optional("config.json")
    ends = [
        token
        for source in (model_keys, model_keys.get("text_config"), optional(_GENERATION_FILE))
        if isinstance(source, dict)
        for token in _many(source.get("eos_token_id"))
        if isinstance(token, int) and 0 <= token < config.vocab_size
    ]
    others = tuple(filter(None, map(_text, listed)))
    template = None if config.template else _template(folder, keys.get("chat_template"))
    sampling = _sampling(optional(_GENERATION_FILE), folder / _GENERATION_FILE)
    return Conventions(
        named, others, frozenset(ends), template, may_open_texts=True, sampling=sampling
    )


class _GenerationConfig(Struct):
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None


def _sampling(keys: dict[str, Any], path: Path) -> dict[str, Any]:
    try:
        settings = asdict(convert(keys, _GenerationConfig))
    except ValidationError as error:
        raise ModelError(f"{path} has a bad setting: {error}.") from None
    if settings.pop("do_sample") is False:
        settings["temperature"] = 0.0
    return {name: value for name, value in settings.items() if value is not None}


def _template(folder: Path, inline: Any) -> str | None:
    if (folder / _TEMPLATE_FILE).exists():
        return read_text(folder / _TEMPLATE_FILE)
    for entry in _many(inline or None):
        match entry:
            case str(source) | {"name": "default", "template": str(source)}:
                return source
    if inline:
        raise ModelError(f"{folder / 'tokenizer_config.json'} has no default chat_template.")
    return None


def _text(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _many(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
