"""The peer: llama.cpp's bare engine, with no HTTP or sampling."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import llama_cpp
import numpy as np

from lwt_engine.diagnostics.timing import new_prompt

_BATCH = 2048
_WARM_UP_TOKENS = 512
_WARM_UP_STEPS = 2
# llama.cpp reads several short prompts faster than one of their total length.
_PREFILL_STREAMS = 1, 8, 32
_MIN_PROMPT = 16


class Row(NamedTuple):
    token: int
    stream: int
    position: int
    wants_logits: bool


class Llama:
    def __init__(self, path: Path) -> None:
        llama_cpp.llama_backend_init()
        parameters = llama_cpp.llama_model_default_params()
        # Not mapped from the file, so that its weights can lie in huge pages as ours do.
        parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self._model: Any = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(_BATCH, 0, 1)
        self._best_streams: dict[int, int] = {}

    def decode_rate(self, streams: int, steps: int) -> float:
        with self._context(streams, _WARM_UP_STEPS + steps) as context:
            # The first steps touch the states' memory and build the graph.
            for step in range(_WARM_UP_STEPS + steps):
                if step == _WARM_UP_STEPS:
                    started = time.perf_counter()
                tokens = enumerate(new_prompt(self._vocab, streams))
                self._run(context, [Row(token, i, step, wants_logits=True) for i, token in tokens])
            return streams * steps / (time.perf_counter() - started)

    def prefill(self, length: int) -> dict[str, float]:
        """Its rate over that many tokens, and among how many streams it does best with them."""
        trial = min(length, _BATCH)
        if trial not in self._best_streams:
            shapes = [n for n in _PREFILL_STREAMS if n == 1 or trial // n >= _MIN_PROMPT]
            self._best_streams[trial] = max(shapes, key=lambda n: self._prefill_rate(trial, n))
        streams = self._best_streams[trial]
        return {"rate": self._prefill_rate(length, streams), "streams": streams}

    def logprobs(self, prompt: list[int]) -> list[float]:
        """Of each token but the first."""
        with self._context(1, len(prompt)) as context:
            self._run(context, [Row(t, 0, i, wants_logits=True) for i, t in enumerate(prompt)])
            shape = len(prompt), self._vocab
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape)
            pairs = zip(logits[:-1], prompt[1:], strict=True)
            return [float(row[t] - np.logaddexp.reduce(row, dtype=float)) for row, t in pairs]

    def _prefill_rate(self, length: int, streams: int) -> float:
        with self._context(streams, math.ceil(length / streams)) as context:
            self._run(context, self._prompts(min(length, _WARM_UP_TOKENS), streams))
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
            rows, started = self._prompts(length, streams), time.perf_counter()
            for first in range(0, length, _BATCH):
                self._run(context, rows[first : first + _BATCH])
            return length / (time.perf_counter() - started)

    def _prompts(self, length: int, streams: int) -> list[Row]:
        """The tokens are dealt to the streams in turn. As in one prompt, one needs logits."""
        return [
            Row(token, i % streams, i // streams, wants_logits=i == length - 1)
            for i, token in enumerate(new_prompt(self._vocab, length))
        ]

    @contextmanager
    def _context(self, streams: int, tokens_each: int) -> Iterator[Any]:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_seq_max, parameters.n_batch = streams, _BATCH
        parameters.n_ctx = max(_BATCH, streams * max(tokens_each, 256))
        threads = joblib.cpu_count(only_physical_cores=True)
        parameters.n_threads = parameters.n_threads_batch = threads
        context: Any = llama_cpp.llama_init_from_model(self._model, parameters)
        yield context
        llama_cpp.llama_free(context)

    def _run(self, context: Any, rows: list[Row]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.seq_id[i][0], batch.pos[i], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode a batch.")
        llama_cpp.llama_synchronize(context)
