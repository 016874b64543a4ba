"""An engine against the reference ops on the CPU, through the very graphs that will serve.

HIP graphs can replay wrong results with no error, so every bucket runs on changing inputs.
"""

import random
import sys
from collections.abc import Iterator
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from lwt_engine.diagnostics.cold_reference import reference_logprobs
from lwt_engine.diagnostics.near_ties import largest_error
from lwt_engine.engine import Engine
from lwt_engine.errors import MismatchError
from lwt_engine.messages import Request, Sampling, Score, Update
from lwt_engine.ops.gpu.program import bucket_sizes
from lwt_engine.ops.interface import CPU
from lwt_engine.ops.reference import ReferenceOps
from lwt_engine.step.runner import MAX_SCORED_ROWS
from lwt_engine.step.sampler import Sampler

TOLERANCE = 0.01
"""In log-probability. Rounding stays far below it, and a wrong kernel lands far above."""
FLOAT16_KV_TOLERANCE = 0.1
"""A last bit can round a key the other way, which moves SmolLM2-135M's by up to 0.005."""

_REPLY_TOKENS = 3
_MAX_COMPARED_TOKENS = 40
_PROMPT_LENGTHS = (21, 5, 37, 21)
# Whatever the penalty does to a reply's tokens, the top_k stay among those that are reported.
_TOP_LOGPROBS = 8
_SAMPLINGS = (
    Sampling(temperature=0.9, top_k=4, top_p=0.9, frequency_penalty=0.3, ignore_eos=True, seed=0),
    Sampling(temperature=0, presence_penalty=2, ignore_eos=True),
    Sampling(temperature=2, top_k=3, min_p=0.1, ignore_eos=True, seed=1),
)


class _Probe(NamedTuple):
    request: Request
    prompt_scores: list[Score]
    reply: list[tuple[int, Score]]
    compared_tokens: int

    @property
    def text(self) -> tuple[int, ...]:
        return (*self.request.prompt, *(token for token, _ in self.reply))[: self.compared_tokens]


def check_engine(engine: Engine, folder: Path, every_bucket: bool = True) -> float:
    """Return the largest error in a log-probability, or raise `MismatchError`.

    A path that has no buckets, such as the CPU's, can be checked with far less work.
    """
    probes, scheduler = list[_Probe](), engine.scheduler
    texts = _Texts(engine.config.vocab_size)
    usual_budget, longest = scheduler.prefill_budget, engine.max_context or sys.maxsize

    def run(budget: int, lengths: list[int], turn: int, compared_tokens: int) -> None:
        group = [texts.request(i, i + turn, min(n, longest)) for i, n in enumerate(lengths)]
        scheduler.prefill_budget = budget
        updates = engine.run(*group)
        probes.extend(_probe(request, updates[request.id], compared_tokens) for request in group)

    # In each bucket the first run captures the graph, and the others replay it.
    for turn, fullness in enumerate((0.5, 1, 0) if every_bucket else ()):
        for budget, lengths in _batches(scheduler.slots, usual_budget, fullness, longest):
            run(budget, lengths, turn, _MAX_COMPARED_TOKENS)
    if not every_bucket:
        run(usual_budget, list(_PROMPT_LENGTHS[:3]), 0, _MAX_COMPARED_TOKENS)
    if engine.pages:
        # One prompt runs into its second page, and its reply into a third. Only the other's reply
        # leaves its first, so that their pages interleave.
        page_size = engine.pages.page_size
        run(usual_budget, [2 * page_size - 1, page_size - 1], 0, sys.maxsize)
    scheduler.prefill_budget = usual_budget
    error = _logprob_error(probes, folder, engine.weight_format)
    has_float16_kv = engine.config.kv and engine.config.kv.dtype == "float16"
    if error > (FLOAT16_KV_TOLERANCE if has_float16_kv else TOLERANCE):
        raise MismatchError(f"Log-probabilities differ from the reference's by up to {error:.2g}.")
    # Rounding can move a draw across a boundary, once in some 100,000 tokens.
    distinct = {(probe.text, *(token for token, _ in probe.reply)): probe for probe in probes}
    if sum(not _sampled_right(p, engine.config.vocab_size) for p in distinct.values()) > 1:
        raise MismatchError("Sampled tokens differ from the reference's.")
    if not _runs_ahead_right(engine):
        raise MismatchError("Steps run back to back differ from steps run one at a time.")
    return error


class _Texts:
    """Every row is compared, so rows share a few texts that the reference reads just once."""

    def __init__(self, vocab_size: int) -> None:
        generator = random.Random(0)
        self._texts = [
            generator.choices(range(vocab_size), k=_MAX_COMPARED_TOKENS) for _ in _SAMPLINGS
        ]

    def request(self, request_id: int, variant: int, length: int) -> Request:
        variant %= len(self._texts)
        prompt = list(islice(cycle(self._texts[variant]), length))
        return Request(request_id, prompt, _REPLY_TOKENS, _SAMPLINGS[variant], _TOP_LOGPROBS, True)


def _batches(
    slots: int, budget: int, fullness: float, longest: int
) -> Iterator[tuple[int, list[int]]]:
    """A prefill budget and prompt lengths, to reach each bucket and fill it this far."""

    def counts(limit: int) -> list[int]:
        spans = pairwise([0, *bucket_sizes(limit)])
        return [smaller + 1 + int(fullness * (size - smaller - 1)) for smaller, size in spans]

    for replies in counts(slots):
        yield budget, [1] * replies
    for rows in counts(slots + budget):
        lengths: list[int] = []
        for length in islice(cycle(min(n, longest) for n in _PROMPT_LENGTHS), slots - 1):
            if sum(lengths) + length >= min(rows, budget):
                break
            lengths.append(length)
        yield budget, [*lengths, min(rows, budget) - sum(lengths)]
    for scored in counts(min(budget, MAX_SCORED_ROWS)):
        yield budget, [scored + 1]
    # Prompts that go on from a state, beside a reply.
    yield min(budget, 7), [1, 13, 13]


def _probe(request: Request, updates: list[Update], compared_tokens: int) -> _Probe:
    if error := updates[-1].error:
        raise MismatchError(error)
    reply = [(u.token, u.score) for u in updates if u.token is not None and u.score]
    prompt_scores = [score for update in updates for score in update.prompt_scores]
    return _Probe(request, prompt_scores, reply, compared_tokens)


def _logprob_error(probes: list[_Probe], folder: Path, weight_format: torch.dtype) -> float:
    """The reference reads each prompt and reply as one text, and scores it."""
    texts = list(dict.fromkeys(probe.text for probe in probes))
    reference = dict(zip(texts, reference_logprobs(folder, weight_format, texts), strict=True))
    actual, expected = [], []
    for probe in probes:
        expected += reference[probe.text]
        scores = [*probe.prompt_scores, *(score for _, score in probe.reply)]
        actual += [score.logprob for score in scores[: len(probe.text) - 1]]
    return largest_error(torch.tensor(actual), torch.tensor(expected))


def _sampled_right(probe: _Probe, vocab_size: int) -> bool:
    """Whether the reference draws the same tokens from the engine's own log-probabilities."""
    sampler, slots = Sampler(1, vocab_size, CPU), torch.tensor([0])
    sampler.reset(0, probe.request.sampling)
    for token, score in probe.reply:
        logits = torch.full((1, vocab_size), -1e6)
        logits[0, score.top_tokens] = torch.tensor(score.top_logprobs)
        inputs = logits, slots, torch.tensor([sampler.draw(0)]), sampler.state
        if not logits.isfinite().all() or ReferenceOps().sample(*inputs) != token:
            return False
    return True


def _runs_ahead_right(engine: Engine) -> bool:
    """Asking for log-probabilities makes the host wait for each step."""

    def reply(top_logprobs: int | None) -> list[int | None]:
        sampling = Sampling(temperature=2, ignore_eos=True, seed=0)
        request = Request(0, [0], 1 + engine.tokens_per_sync, sampling, top_logprobs)
        return [update.token for update in engine.run(request)[0]]

    return reply(None) == reply(0)
