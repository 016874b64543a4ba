"""Moves sequences along their grammars, and gives the sampler their token masks.

A mask usually takes microseconds, but under an ambiguous schema a tenth of a second. Those are
computed beside the steps, so that only their own sequences wait for them.
"""

import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait

from lwt_engine.errors import RequestError
from lwt_engine.shared.grammars import thread_of
from lwt_engine.step.sampler import Sampler
from lwt_engine.step.sequence import Sequence

MAX_SECONDS_PER_STEP = 0.025
# Short, since the step loop takes no commands while it waits.
_WAIT_SECONDS = 0.005


class Masks:
    def __init__(self, sampler: Sampler, end_tokens: Collection[int]) -> None:
        self._sampler, self._end_tokens = sampler, end_tokens
        self._computing: dict[Sequence, Future[None]] = {}
        self._seconds_this_step = 0.0

    def start(self, sequence: Sequence) -> None:
        """Whenever it gets a slot."""
        if sequence.matcher:
            self._apply(sequence)
        elif sequence.grammar:
            sequence.matcher = sequence.grammar.copy()
            self.advance(sequence, list(sequence.output))

    def advance(self, sequence: Sequence, tokens: list[int]) -> None:
        if (matcher := sequence.matcher) is None:
            return
        if tokens and self._seconds_this_step + matcher.seconds >= MAX_SECONDS_PER_STEP:
            sequence.awaits_mask = True
            thread = thread_of(sequence.request.owner)
            self._computing[sequence] = thread.submit(matcher.advance, tokens)
            return
        started = time.perf_counter()
        if tokens:
            matcher.advance(tokens)
        self._apply(sequence)
        self._seconds_this_step += time.perf_counter() - started

    def begin_step(self) -> dict[int, RequestError]:
        """Apply the masks that have become ready. Returns the requests whose grammar failed."""
        self._seconds_this_step, failures = 0, {}
        for sequence in [s for s, future in self._computing.items() if future.done()]:
            try:
                self._computing.pop(sequence).result()
            except RequestError as error:
                failures[sequence.request.id] = error
            else:
                sequence.awaits_mask = False
                self._apply(sequence)
        return failures

    def wait(self) -> bool:
        """Briefly, for any mask. False if none is being computed."""
        wait(self._computing.values(), _WAIT_SECONDS, FIRST_COMPLETED)
        return bool(self._computing)

    def remove(self, sequence: Sequence) -> None:
        if future := self._computing.pop(sequence, None):
            future.cancel()

    def _apply(self, sequence: Sequence) -> None:
        if sequence.matcher and sequence.is_running and not sequence.awaits_mask:
            self._sampler.allow_only(sequence.slot, sequence.matcher.allowed(self._end_tokens))
