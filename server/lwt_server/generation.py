"""The request pipeline: a job goes to the engine, and comes back as one stream of deltas."""

import asyncio
import itertools
from collections.abc import AsyncIterator

import msgspec

from lwt_engine.messages import Request, Sampling
from lwt_server.choice import Choice
from lwt_server.engine_client import EngineClient, Inbox
from lwt_server.errors import ApiError
from lwt_server.job import Delta, Job

MOST_CHOICES = 128
MOST_TOKENS = 262_144
"""For one job, over all its choices: prompt tokens plus `max_tokens`."""

# A backlog is worked off in batches of this size, with other requests served in between.
_MOST_UPDATES_AT_ONCE = 256
_request_ids = itertools.count()


def check_size(choices: int, tokens: int) -> None:
    if choices > MOST_CHOICES:
        raise ApiError(400, f"Prompts times n must be at most {MOST_CHOICES}.", "n")
    if tokens > MOST_TOKENS:
        message = (
            f"For one request, this model's maximum context length is {MOST_TOKENS} tokens "
            f"(prompt plus max_tokens, over all choices), but it asks for {tokens}."
        )
        raise ApiError(400, message, "prompt", "context_length_exceeded")


class Generation:
    """Admitted once constructed. Its owner must `close` it, however the request ends."""

    def __init__(self, job: Job, engine: EngineClient) -> None:
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in job.prompts)
        copies = job.choices_per_prompt
        most_tokens = self.prompt_tokens + len(job.prompts) * job.max_tokens
        check_size(copies * len(job.prompts), copies * most_tokens)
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
            updates = [await self._inbox.get()]
            while len(updates) < _MOST_UPDATES_AT_ONCE and not self._inbox.empty():
                updates.append(self._inbox.get_nowait())
            deltas, error = [], None
            for update in updates:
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
            if not self._inbox.empty():
                await asyncio.sleep(0)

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


def _with_own_seed(sampling: Sampling, copy: int) -> Sampling:
    if sampling.seed is None:
        return sampling
    # A large odd stride keeps one seed's choices apart from those of the seeds near it.
    seed = (sampling.seed + copy * 0x9E3779B97F4A7C15) % 2**64
    return msgspec.structs.replace(sampling, seed=seed)
