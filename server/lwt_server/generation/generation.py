"""A job goes to the engine, and comes back as one stream of deltas."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator

import msgspec

from lwt_engine.messages import Request, Sampling, Update
from lwt_server.engine_link.client import EngineClient, Inbox, failure_of, request_ids
from lwt_server.generation.choice import Choice
from lwt_server.generation.deltas import Delta, Usage
from lwt_server.generation.job import Job

# A backlog is worked off about this many tokens at a time, with other requests in between.
_BATCH_TOKENS = 256


class Generation:
    """A `Reply` from the engine, queued once constructed."""

    def __init__(self, job: Job, engine: EngineClient, owner: str) -> None:
        self.id, self.created, self.model = job.id, int(time.time()), job.model
        self._copies = copies = job.choices_per_prompt
        self._engine, self._inbox = engine, Inbox()
        self._unfinished: dict[int, Choice] = {}
        requests: list[Request] = []
        tokens_of = [prompt.context.tokens + prompt.tokens for prompt in job.prompts]
        for index, (prompt, copy) in enumerate(itertools.product(job.prompts, range(copies))):
            # Scores come from reading a prompt, so a choice that shows them reads it itself.
            follows = copy > 0 and not prompt.scored
            tokens = tokens_of[index // copies]
            request = Request(
                id=next(request_ids),
                prompt=tokens[-1:] if follows else tokens,
                max_tokens=job.max_tokens,
                sampling=_with_own_seed(prompt.sampling, copy),
                top_logprobs=job.top_logprobs,
                score_prompt=prompt.scored,
                unscored=max(1, len(prompt.context.tokens)),
                origin=None if follows else prompt.context.origin,
                shares_prompt_with=requests[index - copy].id if follows else None,
                grammar=job.grammar,
                owner=owner,
                position=prompt.context.skipped + (len(tokens) - 1 if follows else 0),
            )
            requests.append(request)
            self._unfinished[request.id] = Choice(
                index, prompt, job.model.vocabulary, job.stop_tokens
            )
        self.choices = list(self._unfinished.values())
        engine.submit(job.model.index, requests, self._inbox)

    @property
    def usage(self) -> Usage:
        prompt_tokens = cached_tokens = 0
        for choice in self.choices[:: self._copies]:
            context = choice.prompt.context
            prompt_tokens += context.skipped + len(context.tokens) + len(choice.prompt.tokens)
            cached_tokens += context.skipped + choice.cached
        return Usage(prompt_tokens, cached_tokens, sum(len(c.sampled) for c in self.choices))

    def close(self) -> None:
        self._engine.abort(self._unfinished)

    async def is_admitted(self) -> bool:
        """Wait until the one choice has a slot. False if the engine lacks its origin."""
        try:
            update = await self._inbox.get()
        except asyncio.CancelledError:
            self.close()
            raise
        if update.error and update.fault != "missing origin":
            raise failure_of(update)
        self.choices[0].cached = update.cached or 0
        return not update.error

    async def stream(self) -> AsyncIterator[list[Delta]]:
        while self._unfinished:
            # Ahead of a slow reader's backlog, which there is no time left to send.
            self._engine.check_running()
            deltas, error = [], None
            for update in await self._next_updates():
                if (choice := self._unfinished.get(update.id)) is None:
                    continue
                if update.error:
                    error = failure_of(update)
                    break
                if update.cached is not None:
                    choice.cached = update.cached
                    continue
                delta = choice.take(update)
                if delta.finish:
                    del self._unfinished[update.id]
                    self._engine.abort([update.id])
                if delta.text or delta.scored or delta.finish:
                    deltas.append(delta)
            if deltas:
                yield deltas
            if error:
                raise error

    async def _next_updates(self) -> list[Update]:
        if not self._inbox.empty():
            await asyncio.sleep(0)
        updates = [await self._inbox.get()]
        tokens = 0
        while tokens < _BATCH_TOKENS and not self._inbox.empty():
            updates.append(self._inbox.get_nowait())
            tokens += 1 + len(updates[-1].prompt_scores)
        return updates


def _with_own_seed(sampling: Sampling, copy: int) -> Sampling:
    if sampling.seed is None:
        return sampling
    # A large odd stride keeps one seed's choices apart from those of the seeds near it.
    seed = (sampling.seed + copy * 0x9E3779B97F4A7C15) % 2**64
    return msgspec.structs.replace(sampling, seed=seed)
