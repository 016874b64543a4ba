"""Continuous batching for one model: each step is schedule, run, record."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from lwt_engine.cache.resume import Resumer
from lwt_engine.errors import RequestError
from lwt_engine.messages import Request, Score, Update
from lwt_engine.models.base import AnyModel
from lwt_engine.ops.interface import NOT_FINITE
from lwt_engine.shared.grammars import Grammars, Matcher
from lwt_engine.shared.settings import NO_SNAPSHOTS, Budgets
from lwt_engine.step.logprobs import score
from lwt_engine.step.runner import MAX_SCORED_ROWS, Runner
from lwt_engine.step.scheduler import Chunk, Scheduler, Sequence


class Engine:
    def __init__(
        self,
        model: AnyModel,
        slots: int,
        prefill_budget: int = 256,
        tokens_per_sync: int = 1,
        cache: Budgets = NO_SNAPSHOTS,
        prefill_budget_while_decoding: int | None = None,
        end_tokens: Collection[int] = (),
        grammars: Grammars | None = None,
    ) -> None:
        """A batch of fewer replies than `tokens_per_sync` takes several steps in one `step`.

        `end_tokens` end a reply, as the config's own EOS does.
        """
        self.model, self.config, self.weight_format = model, model.config, model.ops.weight_format
        self.scheduler = Scheduler(
            slots, prefill_budget, prefill_budget_while_decoding or prefill_budget
        )
        self.runner = Runner(
            model, slots, slots + prefill_budget, max(slots, tokens_per_sync), end_tokens
        )
        self._sampler = self.runner.sampler
        self._resumer = Resumer(self.runner.states, cache, self.scheduler)
        self.snapshots = self._resumer.snapshots
        self.tokens_per_sync = tokens_per_sync
        self.grammars = grammars
        self._matchers: dict[int, Matcher] = {}
        self.batch_size = 0
        """Of the last step."""
        self.must_flush = False
        """Whether the last step did more than carry replies on."""

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + self._resumer.following

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        """Queue a request. Kernels check no bounds, so its ids and length are checked here."""
        if request.id in self.scheduler.running or request.id in self.scheduler.waiting:
            raise RequestError(f"Request {request.id} is already in the engine.")
        if not request.prompt:
            raise RequestError("The prompt has no tokens.")
        self.config.check_tokens(request.prompt)
        self.config.check_tokens(request.sampling.logit_bias)
        if request.grammar and not self.grammars:
            raise RequestError("This engine has no tokenizer to follow a grammar with.")
        if (window := self.config.max_context) is not None:
            room = window + 1 - request.position - len(request.prompt)
            if room < 1 or request.position < 0:
                raise RequestError(f"This model's context is {window} tokens.")
            request = replace(request, max_tokens=min(request.max_tokens, room))
        self._resumer.add(request)

    def abort(self, request_id: int) -> None:
        self._resumer.cancel(request_id)
        self._remove(request_id)

    def run(self, *requests: Request) -> dict[int, list[Update]]:
        """Add requests and step until idle; return the updates by request id."""
        for request in requests:
            self.add(request)
        updates = defaultdict(list)
        while self.has_work:
            for update in self.step():
                updates[update.id].append(update)
        return dict(updates)

    def step(self, others_decoding: bool = False) -> list[Update]:
        updates = [update for new in self.scheduler.admit() for update in self._start(new)]
        chunks = self.scheduler.schedule(others_decoding)
        self.batch_size = len(chunks)
        self.must_flush = bool(updates) or not all(chunk.sequence.generated for chunk in chunks)
        if not chunks:
            return updates
        for tokens in self.runner.run(chunks, self._steps_for(chunks)):
            scores = self._score_tokens(chunks, tokens)
            for index, chunk in enumerate(chunks):
                if chunk.sequence.request.id not in self.scheduler.running:
                    continue
                update = Update(
                    chunk.sequence.request.id,
                    token=tokens[index] if chunk.wants_token else None,
                    score=scores.get(index),
                    prompt_scores=self._score_prompt(index, chunk),
                )
                update = self._record(chunk, update)
                if (
                    update.token is not None
                    or update.prompt_scores
                    or update.finish
                    or update.error
                ):
                    updates.append(update)
        return updates

    def _steps_for(self, chunks: list[Chunk]) -> int:
        """How many steps the device can take before the host is needed."""
        steps = self.tokens_per_sync // len(chunks)
        for sequence, _ in chunks:
            request, generated = sequence.request, sequence.generated
            if steps <= 1 or request.top_logprobs is not None or request.grammar:
                return 1
            if generated < max(1, request.sampling.min_tokens):
                return 1
            steps = min(steps, request.max_tokens - generated)
        return steps

    def _start(self, sequence: Sequence) -> Iterator[Update]:
        request, sampling = sequence.request, sequence.request.sampling
        self._resumer.start(sequence)
        if request.origin:
            yield Update(request.id, cached=sequence.num_computed)
        if not sequence.unread:
            self._remove(request.id)
            yield Update(request.id, finish="length", saved=sequence.saved)
            return
        self._sampler.reset(sequence.slot, sampling)
        if sampling.min_tokens:
            self._sampler.allow(sequence.slot, self.runner.ends, False)
        if request.grammar and (failure := self._constrain(sequence)):
            yield failure

    def _constrain(self, sequence: Sequence) -> Update | None:
        """Mask the next token, or else end the request and say why."""
        request, token = sequence.request, sequence.tokens[-1] if sequence.generated else None
        try:
            if self.grammars and request.grammar and token is None:
                self._matchers[request.id] = self.grammars.start(request.grammar)
            self._sampler.allow_only(sequence.slot, self._matchers[request.id].allowed_after(token))
            self._sampler.allow(sequence.slot, self.runner.ends - {self.config.eos_token_id}, False)
        except RequestError as error:
            self.abort(request.id)
            return Update(request.id, error=str(error), fault="request")
        return None

    def _remove(self, request_id: int) -> None:
        self.must_flush = True
        self._matchers.pop(request_id, None)
        self.scheduler.remove(request_id)

    def _record(self, chunk: Chunk, update: Update) -> Update:
        sequence, request = chunk.sequence, chunk.sequence.request
        if update.token == NOT_FINITE or any(math.isnan(s.logprob) for s in update.prompt_scores):
            self._remove(request.id)
            return Update(request.id, error="The model's logits are not finite.", fault="model")
        sequence.num_computed += chunk.length
        if update.token is not None:
            sequence.tokens.append(update.token)
            if sequence.generated == request.sampling.min_tokens:
                self._sampler.allow(sequence.slot, self.runner.ends, True)
        if update.token in self.runner.ends and not request.sampling.ignore_eos:
            update.finish = "stop"
        elif not sequence.unread or 0 < request.max_tokens <= sequence.generated:
            update.finish = "length"
        self._resumer.advanced(sequence, finished=update.finish is not None)
        if sequence.saved and (update.finish or update.token is not None):
            update.saved, sequence.saved = sequence.saved, []
        if update.finish:
            self._remove(request.id)
        elif request.grammar and update.token is not None:
            return self._constrain(sequence) or update
        return update

    def _score_tokens(self, chunks: list[Chunk], tokens: list[int]) -> dict[int, Score]:
        top_counts = {
            index: top
            for index, chunk in enumerate(chunks)
            if (top := chunk.sequence.request.top_logprobs) is not None and chunk.wants_token
        }
        if not top_counts:
            return {}
        rows = list(top_counts)
        logits = self.runner.logits[rows]
        scores = score(logits, [tokens[row] for row in rows], list(top_counts.values()))
        return dict(zip(rows, scores, strict=True))

    def _score_prompt(self, index: int, chunk: Chunk) -> list[Score]:
        request, first = chunk.sequence.request, chunk.sequence.num_computed + 1
        if not request.score_prompt or request.top_logprobs is None:
            return []
        following = request.prompt[first : first + chunk.length]
        scores = []
        for start in range(max(0, request.unscored - first), len(following), MAX_SCORED_ROWS):
            tokens = following[start : start + MAX_SCORED_ROWS]
            logits = self.runner.logits_within(index, start, len(tokens))
            scores += score(logits, tokens, [request.top_logprobs] * len(tokens))
        return scores
