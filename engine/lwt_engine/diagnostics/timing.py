"""Tokens a second in the engine, with no HTTP."""

import random
import time
from typing import TYPE_CHECKING

from lwt_engine.messages import Request, Sampling

if TYPE_CHECKING:
    from lwt_engine.engine import Engine

_random = random.Random(0)


def new_prompt(vocab_size: int, length: int) -> list[int]:
    """Never the same twice: equal prompts would route to the same experts."""
    return _random.choices(range(vocab_size), k=length)


def decode_rate(engine: "Engine", streams: int, steps: int, temperature: float = 1) -> float:
    """After the step that reads the prompts."""
    for index in range(streams):
        prompt = new_prompt(engine.config.vocab_size, 1)
        engine.add(Request(index, prompt, 1 + steps, Sampling(temperature, ignore_eos=True)))
    engine.step()
    started, tokens = time.perf_counter(), 0
    while engine.has_work:
        tokens += len(engine.step())
    return tokens / (time.perf_counter() - started)


def prefill_rate(engine: "Engine", length: int) -> float:
    request = Request(0, new_prompt(engine.config.vocab_size, length), 1)
    started = time.perf_counter()
    engine.run(request)
    return length / (time.perf_counter() - started)
