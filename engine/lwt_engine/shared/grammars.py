"""Token masks that hold a reply to an llguidance grammar. Importing this does not import torch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lwt_engine.errors import RequestError
from lwt_engine.shared.configs.base import ModelConfig

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 32
_MAX_PARSER_ITEMS = 50_000
# The compiler recurses along a schema's references, and an overflow would end the process.
_STACK_BYTES = 512 << 20


def _thread_with_a_deep_stack() -> ThreadPoolExecutor:
    thread, usual = ThreadPoolExecutor(1), threading.stack_size(_STACK_BYTES)
    thread.submit(int)
    threading.stack_size(usual)
    return thread


_compiler = _thread_with_a_deep_stack()


class Matcher:
    def __init__(self, matcher: "LLMatcher", config: ModelConfig) -> None:
        self._matcher, self._config = matcher, config

    def allowed_after(self, token: int | None) -> np.ndarray:
        """The next token's mask. Once the grammar is complete, it allows only EOS."""
        if token is not None:
            self._matcher.consume_token(token)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._config.vocab_size, bitorder="little").view(bool)
        cause = " ".join(self._matcher.get_error().partition("\n<")[0].split())[:300]
        if mask[self._config.eos_token_id] and not (cause or self._matcher.is_accepting()):
            cause = "it spells out a special token"
        if cause:
            raise RequestError(f"The schema cannot be enforced: {cause}")
        return mask


class Grammars:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder, self._config = folder, config
        self.compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)
        """Slow the first time, so worth calling on another thread before `start`."""

    def start(self, grammar: str) -> Matcher:
        return Matcher(self.compiled(grammar).deep_copy(), self._config)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
        compile_it = partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
        return _compiler.submit(compile_it).result()

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        config, source = self._config, (self._folder / "tokenizer.json").read_text("utf-8-sig")
        try:
            return LLTokenizer(source, config.vocab_size, config.eos_token_id)
        except ValueError as error:
            raise RequestError("This model's tokenizer cannot follow a schema.") from error
