"""Token masks that hold a reply to an llguidance grammar. Importing this does not import torch."""

import copy
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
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


_threads = defaultdict[str, ThreadPoolExecutor](_thread_with_a_deep_stack)


def thread_of(owner: str) -> ThreadPoolExecutor:
    """For slow work on grammars. Each owner has one, so that nobody waits for another's."""
    return _threads[owner]


class Matcher:
    """A place in a grammar."""

    def __init__(self, matcher: "LLMatcher", config: ModelConfig) -> None:
        self._matcher, self._config = matcher, config
        self._bits = self._next_bits()
        self.seconds = 0.0
        """How long it last took to advance."""

    def copy(self) -> "Matcher":
        own = copy.copy(self)
        own._matcher = self._matcher.deep_copy()
        return own

    def advance(self, tokens: list[int]) -> None:
        started = time.perf_counter()
        self._matcher.consume_tokens(tokens)
        self._bits = self._next_bits()
        self.seconds = time.perf_counter() - started

    def allowed(self, end_tokens: Collection[int]) -> np.ndarray:
        """The next token's mask. Every end token is allowed just where the grammar may end."""
        mask = np.unpackbits(self._bits, count=self._config.vocab_size, bitorder="little")
        mask[list(end_tokens)] = mask[self._config.eos_token_id]
        return mask.view(bool)

    def _next_bits(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        cause = " ".join(self._matcher.get_error().partition("\n<")[0].split())[:300]
        byte, bit = divmod(self._config.eos_token_id, 8)
        if not cause and bits[byte] >> bit & 1 and not self._matcher.is_accepting():
            cause = "it spells out a special token"
        if cause:
            raise RequestError(f"The schema cannot be enforced: {cause}")
        return bits


class Grammars:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder, self._config = folder, config
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def compile(self, grammar: str, owner: str = "") -> Future[Matcher]:
        """The grammar's start, or a `RequestError`. Owners share none, or timing would tell."""
        return thread_of(owner).submit(self._compiled, grammar, owner)

    def _compile(self, grammar: str, _owner: str) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        return Matcher(matcher, self._config)

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        config = self._config
        try:
            source = (self._folder / "tokenizer.json").read_text("utf-8-sig")
            return LLTokenizer(source, config.vocab_size, config.eos_token_id)
        except (OSError, ValueError) as error:
            raise RequestError("This model's tokenizer cannot follow a schema.") from error
