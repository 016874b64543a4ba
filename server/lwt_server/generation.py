"""The request pipeline: a job goes to the engine, and comes back as one stream of deltas."""

import asyncio
import itertools
from collections.abc import AsyncIterator

import msgspec

from lwt_engine.messages import Request, Sampling, Update
from lwt_server import limits
from lwt_server.choice import Choice
from lwt_server.engine_client import EngineClient, Inbox
from lwt_server.errors import ApiError
from lwt_server.job import Delta, Job

# A backlog is worked off about this many tokens at a time, with other requests in between.
_BATCH_TOKENS = 256
_request_ids = itertools.count()


class Generation:
    """Admitted once constructed. Its owner must `close` it, however the request ends."""

    def __init__(self, job: Job, engine: EngineClient) -> None:
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in job.prompts)
        copies = job.choices_per_prompt
        limits.check_tokens(copies * self.prompt_tokens, copies * len(job.prompts) * job.max_tokens)
        self._engine, self._inbox = engine, Inbox()
        self._unfinished: dict[int, Choice] = {}
        requests = []
        for index, (prompt, copy) in enumerate(itertools.product(job.prompts, range(copies))):
            request = Request(
                next(_request_ids),
                prompt.tokens,
                job.max_tokens,
                _with_own_seed(prompt.sampling, copy),
                job.top_logprobs,
                prompt.scored,
            )
            requests.append(request)
            self._unfinished[request.id] = Choice(index, prompt, job.model.vocabulary)
        self._choices = list(self._unfinished.values())
        engine.submit(job.model.index, requests, self._inbox)

    @property
    def completion_tokens(self) -> int:
        return sum(choice.generated for choice in self._choices)

    def close(self) -> None:
        self._engine.abort(self._unfinished)

    async def stream(self) -> AsyncIterator[list[Delta]]:
        """Yields all that has arrived at once, so that a reader who lags catches up cheaply."""
        while self._unfinished:
            deltas, error = [], None
            for update in await self._next_updates():
                if (choice := self._unfinished.get(update.id)) is None:
                    continue
                if error := update.error:
                    break
                delta = choice.take(update)
                if delta.finish:
                    del self._unfinished[update.id]
                    self._engine.abort([update.id])
                if delta.text or delta.scored or delta.finish:
                    deltas.append(delta)
            if deltas:
                yield deltas
            if error:
                raise ApiError(503, error)

    async def collect(self) -> list[Delta]:
        """The stream, joined into one delta for each choice."""
        parts: list[list[Delta]] = [[] for _ in self._choices]
        async for deltas in self.stream():
            for delta in deltas:
                parts[delta.index].append(delta)
        return [
            Delta(
                index,
                "".join(delta.text for delta in deltas),
                [token for delta in deltas for token in delta.scored],
                deltas[-1].finish,
            )
            for index, deltas in enumerate(parts)
        ]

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
