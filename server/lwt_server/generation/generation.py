"""A job goes to the engine, and comes back as one stream of deltas."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from lwt_engine.messages import Request, Sampling, Update
from lwt_server import limits
from lwt_server.engine_link.client import EngineClient, Inbox, failure_of, request_ids
from lwt_server.errors import ApiError
from lwt_server.generation.choice import Choice
from lwt_server.generation.deltas import Delta, Usage
from lwt_server.generation.job import Context, Job, LostPagesError, Prompt

# A backlog is worked off about this many tokens at a time, with other requests in between.
_BATCH_TOKENS = 256


Reload = Callable[[], Awaitable[Context]]
"""Gives a session's context anew, with a state that the engine need not have."""


class Generation:
    """A `Reply` from the engine."""

    @classmethod
    async def start(
        cls, job: Job, engine: EngineClient, owner: str, reload: Reload | None = None
    ) -> "Generation":
        """Queue it. A grammar that does not compile is an error here, before any stream begins."""
        generation = cls(job, engine, owner, reload)
        if job.grammar and (update := await generation._next_update()).error:
            generation.close()
            if update.fault == "request":
                param = job.grammar_param
                raise ApiError(400, f"Invalid '{param}': {update.error}", param)
            raise failure_of(update)
        return generation

    def __init__(
        self, job: Job, engine: EngineClient, owner: str, reload: Reload | None = None
    ) -> None:
        self.id, self.created, self.model = job.id, int(time.time()), job.model
        self._job, self._owner, self._reload = job, owner, reload
        self._engine, self._inbox = engine, Inbox()
        self._unfinished: dict[int, Choice] = {}
        self._context = job.prompts[0].context
        """As it was last sent."""
        self._num_scored = 0
        """Scores that have come for the prompt, if there is just one."""
        requests: list[Request] = []
        for prompt in job.prompts:
            length = prompt.context.skipped + len(prompt.context.tokens) + len(prompt.tokens)
            limits.check_window(length, engine.max_context(job.model))
            first = self._request(prompt, prompt.context)
            for copy in range(job.choices_per_prompt):
                request = _another_choice(first, copy) if copy else first
                self._unfinished[request.id] = Choice(
                    len(requests), prompt, job.model.vocabulary, job.stop_tokens
                )
                requests.append(request)
        self.choices = list(self._unfinished.values())
        self._submit(requests)

    @property
    def usage(self) -> Usage:
        prompt_tokens = cached_tokens = 0
        for choice in self.choices[:: self._job.choices_per_prompt]:
            context = choice.prompt.context
            prompt_tokens += context.skipped + len(context.tokens) + len(choice.prompt.tokens)
            cached_tokens += context.skipped + choice.cached
        generated = sum(len(choice.sampled) for choice in self.choices)
        reasoned = sum(choice.reasoning_tokens for choice in self.choices)
        return Usage(prompt_tokens, cached_tokens, generated, reasoned)

    def close(self) -> None:
        self._engine.abort(self._unfinished)

    async def is_admitted(self) -> bool:
        """Wait until the one choice has a slot. False if the engine lacks its origin."""
        update = await self._next_update()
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
                if update.fault == "missing origin" and self._reload:
                    await self._send_again(update.id)
                    continue
                if update.wants_pages:
                    await self._send_pages(update.id)
                    continue
                if update.error:
                    error = failure_of(update)
                    break
                if update.cached is not None:
                    choice.cached = update.cached
                    continue
                self._num_scored += len(update.prompt_scores)
                delta = choice.take(update)
                if delta.finish:
                    del self._unfinished[update.id]
                    self._engine.abort([update.id])
                if delta.text or delta.scored or delta.finish or delta.reasoning:
                    deltas.append(delta)
            if deltas:
                yield deltas
            if error:
                raise error

    def _request(self, prompt: Prompt, context: Context) -> Request:
        job = self._job
        return Request(
            id=next(request_ids),
            prompt=context.tokens + prompt.tokens,
            max_tokens=job.max_tokens,
            sampling=_with_own_seed(prompt.sampling, 0),
            top_logprobs=job.top_logprobs,
            score_prompt=prompt.scored,
            unscored=max(1, len(context.tokens)),
            origin=context.origin,
            grammar=job.grammar,
            position=context.skipped,
            owner=self._owner,
            snapshot_at=prompt.snapshot_at,
        )

    def _submit(self, requests: list[Request]) -> None:
        self._engine.submit(self.model.index, requests, self._inbox)
        # It has been sent, and would otherwise be held for as long as the reply runs.
        if (origin := requests[0].origin) and origin.state is not None:
            origin.state.release()

    async def _send_again(self, request_id: int) -> None:
        """For a session's turn, once every state that it had is gone."""
        assert self._reload
        self._context, choice = await self._reload(), self._unfinished.pop(request_id)
        request = self._request(choice.prompt, self._context)
        unscored = request.unscored + self._num_scored
        request = replace(request, output=list(choice.sampled), unscored=unscored)
        self._unfinished[request.id] = choice
        self._submit([request])

    async def _send_pages(self, request_id: int) -> None:
        assert self._context.read_pages
        try:
            async for pages in self._context.read_pages():
                await self._engine.fill(self.model.index, request_id, pages)
        except LostPagesError:
            self._engine.abort([request_id])
            await self._send_again(request_id)
            (choice,) = self.choices
            choice.cached = self._context.skipped - choice.prompt.context.skipped

    async def _next_update(self) -> Update:
        try:
            return await self._inbox.get()
        except asyncio.CancelledError:
            self.close()
            raise

    async def _next_updates(self) -> list[Update]:
        if not self._inbox.empty():
            await asyncio.sleep(0)
        updates = [await self._inbox.get()]
        tokens = 0
        while tokens < _BATCH_TOKENS and not self._inbox.empty():
            updates.append(self._inbox.get_nowait())
            tokens += 1 + len(updates[-1].prompt_scores)
        return updates


def _another_choice(first: Request, copy: int) -> Request:
    request = replace(first, id=next(request_ids), sampling=_with_own_seed(first.sampling, copy))
    # Scores come from reading a prompt, so a choice that shows them reads it itself.
    if first.score_prompt:
        return request
    position = first.position + len(first.prompt) - 1
    return replace(
        request,
        prompt=first.prompt[-1:],
        position=position,
        origin=None,
        shares_prompt_with=first.id,
    )


def _with_own_seed(sampling: Sampling, copy: int) -> Sampling:
    if sampling.seed is None:
        return sampling
    # A large odd stride keeps one seed's choices apart from those of the seeds near it.
    seed = (sampling.seed + copy * 0x9E3779B97F4A7C15) % 2**64
    return replace(sampling, seed=seed)
