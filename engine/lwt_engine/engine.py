"""Continuous batching for one model: each step is schedule, run, record."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from lwt_engine.cache.admission import Admission
from lwt_engine.cache.pages import PagePool
from lwt_engine.cache.resume import Resumer
from lwt_engine.cache.snapshots import Snapshots
from lwt_engine.errors import MissingOriginError, RequestError
from lwt_engine.messages import Fault, Request, Score, Update
from lwt_engine.models.base import AnyModel
from lwt_engine.ops.interface import NOT_FINITE
from lwt_engine.shared.grammars import Grammars, Matcher
from lwt_engine.shared.settings import NO_SNAPSHOTS, PAGE_SIZE, Budgets
from lwt_engine.step.logprobs import score
from lwt_engine.step.masks import Masks
from lwt_engine.step.runner import MAX_SCORED_ROWS, Runner
from lwt_engine.step.scheduler import Scheduler
from lwt_engine.step.sequence import Chunk, Sequence

_DEFAULT_TOKENS_PER_SLOT = 8192


def refusal(request_id: int, error: RequestError) -> Update:
    fault: Fault = "missing origin" if isinstance(error, MissingOriginError) else "request"
    return Update(request_id, error=str(error), fault=fault)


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
        num_token_ids: int | None = None,
        grammars: Grammars | None = None,
        pages: int | None = None,
        page_size: int = PAGE_SIZE,
    ) -> None:
        """A batch of fewer replies than `tokens_per_sync` takes several steps in one `step`.

        `end_tokens` end a reply, as the config's own EOS does. Only ids below `num_token_ids`, the
        tokenizer's, are sampled. `pages` are for a model with attention.
        """
        self.model, self.config, self.weight_format = model, model.config, model.ops.weight_format
        self.tokens_per_sync, self.grammars = tokens_per_sync, grammars
        self.max_context = self.config.max_context
        """The model's window, or less if the pages hold less."""
        slot_tokens = min(self.max_context or 0, _DEFAULT_TOKENS_PER_SLOT)
        pages = pages or slots * (slot_tokens // page_size + 3)
        self.scheduler = Scheduler(
            slots, prefill_budget, prefill_budget_while_decoding or prefill_budget
        )
        self.runner = runner = Runner(
            model,
            slots,
            max_num_tokens=slots + prefill_budget,
            max_draws=max(slots, tokens_per_sync),
            end_tokens=end_tokens,
            num_token_ids=num_token_ids,
            pages=pages,
            page_size=page_size,
        )
        self.pages = None
        if runner.kv is not None and runner.page_table is not None and self.max_context:
            self.pages = PagePool(runner.kv[:pages], runner.page_table)
            self.max_context = min(self.max_context, self.pages.max_tokens)
        self.snapshots = Snapshots(self.config.state_bytes, model.ops.device, cache, self.pages)
        self._sampler = runner.sampler
        self._masks = Masks(runner.sampler, runner.ends)
        self._resumer = Resumer(runner.states, self.pages, self.snapshots, self.scheduler)
        self._admission = Admission(self.scheduler, self._resumer, self.pages)
        self._awaits_pages = False
        """Whether nothing can run until the server sends more."""
        self.batch_size = 0
        """Of the last step."""
        self.must_flush = False
        """Whether the last step did more than carry replies on."""

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._resumer.waiting_siblings)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting) and not self._awaits_pages

    def add(self, request: Request, grammar: Matcher | None = None) -> None:
        """Queue a request. Kernels check no bounds, so its ids and length are checked here.

        Its `grammar` is compiled now, unless it is given.
        """
        if request.id in self.scheduler.running or request.id in self.scheduler.waiting:
            raise RequestError(f"Request {request.id} is already in the engine.")
        if not request.prompt:
            raise RequestError("The prompt has no tokens.")
        self.config.check_tokens(request.prompt)
        self.config.check_tokens(request.sampling.logit_bias)
        self.config.check_tokens(request.output or ())
        if request.grammar and grammar is None:
            if self.grammars is None:
                raise RequestError("This engine has no tokenizer to follow a grammar with.")
            grammar = self.grammars.compile(request.grammar, request.owner).result()
        if (window := self.max_context) is not None:
            room = window + 1 - request.position - len(request.prompt)
            if room < 1 or request.position < 0:
                raise RequestError(f"This model's context is {window} tokens.")
            request = replace(request, max_tokens=min(request.max_tokens, room))
        self._resumer.add(Sequence.of(request, grammar))
        self._awaits_pages = False

    def fill(self, request_id: int, data: memoryview) -> list[Update]:
        """Give a request that `wants_pages` the next of them, as `Snapshots.read_pages` does."""
        if (sequence := self.scheduler.running.get(request_id)) is None:
            return []
        self._awaits_pages = False
        try:
            self._resumer.fill(sequence, data)
            return [] if sequence.missing_pages else list(self._begin_reading(sequence))
        except RequestError as error:
            return [self._refuse(request_id, error)]

    def abort(self, request_id: int) -> None:
        sequence = self.scheduler.running.get(request_id)
        # Or a prompt that outlasts its client's patience would never be read, however often sent.
        if sequence and sequence.num_computed and not (sequence.output or sequence.missing_pages):
            self._resumer.save(sequence)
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
        updates = [self._refuse(*failure) for failure in self._masks.begin_step().items()]
        updates += self._admit()
        if self.max_context:
            self._admission.grow(self.tokens_per_sync, self.max_context)
        chunks = self.scheduler.schedule(others_decoding)
        self.batch_size = len(chunks)
        self.must_flush = bool(updates) or not all(chunk.sequence.is_decoding for chunk in chunks)
        self._awaits_pages = bool(self.scheduler.running) and not (chunks or self._masks.wait())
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
            request, generated = sequence.request, len(sequence.output)
            if steps <= 1 or request.top_logprobs is not None or request.grammar:
                return 1
            if not sequence.is_decoding or generated < request.sampling.min_tokens:
                return 1
            steps = min(steps, request.max_tokens - generated)
        return steps

    def _admit(self) -> Iterator[Update]:
        for sequence, start in self._admission.admit():
            try:
                self._resumer.start(sequence, start)
                yield from self._start(sequence)
            except RequestError as error:
                yield self._refuse(sequence.request.id, error)

    def _start(self, sequence: Sequence) -> Iterator[Update]:
        request = sequence.request
        if request.origin and not sequence.was_paused:
            yield Update(request.id, cached=sequence.num_computed)
        if sequence.missing_pages:
            yield Update(request.id, wants_pages=True)
        else:
            yield from self._begin_reading(sequence)

    def _begin_reading(self, sequence: Sequence) -> Iterator[Update]:
        request, sampling = sequence.request, sequence.request.sampling
        if not sequence.num_pending:
            self._remove(request.id)
            yield Update(request.id, finish="length", saved=sequence.saved)
            return
        self._sampler.reset(sequence.slot, sampling, sequence.output)
        if len(sequence.output) < sampling.min_tokens:
            self._sampler.allow(sequence.slot, self.runner.ends, False)
        self._masks.start(sequence)

    def _refuse(self, request_id: int, error: RequestError) -> Update:
        self._remove(request_id)
        return refusal(request_id, error)

    def _remove(self, request_id: int) -> None:
        scheduler = self.scheduler
        if sequence := scheduler.running.get(request_id) or scheduler.waiting.get(request_id):
            self._masks.remove(sequence)
        self.must_flush, self._awaits_pages = True, False
        self._resumer.remove(request_id)
        scheduler.remove(request_id)

    def _record(self, chunk: Chunk, update: Update) -> Update:
        sequence, request = chunk.sequence, chunk.sequence.request
        if update.token == NOT_FINITE or any(math.isnan(s.logprob) for s in update.prompt_scores):
            self._remove(request.id)
            return Update(request.id, error="The model's logits are not finite.", fault="model")
        sequence.num_computed += chunk.length
        sequence.num_scored += len(update.prompt_scores)
        if update.token is not None:
            sequence.output.append(update.token)
            sequence.is_recomputing = False
            if len(sequence.output) == request.sampling.min_tokens:
                self._sampler.allow(sequence.slot, self.runner.ends, True)
        if not sequence.is_recomputing:
            sequence.steps_in_slot += 1
        if update.token in self.runner.ends and not request.sampling.ignore_eos:
            update.finish = "stop"
        elif not sequence.num_pending or 0 < request.max_tokens <= len(sequence.output):
            update.finish = "length"
        self._resumer.advanced(sequence, finished=update.finish is not None)
        if sequence.saved and (update.finish or update.token is not None):
            update.saved, sequence.saved = sequence.saved, []
        if update.finish:
            self._remove(request.id)
        elif sequence.matcher and update.token is not None:
            try:
                self._masks.advance(sequence, [update.token])
            except RequestError as error:
                return self._refuse(request.id, error)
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
        for start in range(
            max(0, chunk.sequence.num_scored - first), len(following), MAX_SCORED_ROWS
        ):
            tokens = following[start : start + MAX_SCORED_ROWS]
            logits = self.runner.logits_within(index, start, len(tokens))
            scores += score(logits, tokens, [request.top_logprobs] * len(tokens))
        return scores
