"""Continuous batching for one model: each step is schedule, run, record."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from lwt_engine.cache.resume import Resumer
from lwt_engine.errors import MissingOriginError, RequestError
from lwt_engine.messages import Fault, Request, Score, Update
from lwt_engine.models.base import AnyModel
from lwt_engine.ops.interface import NOT_FINITE
from lwt_engine.shared.grammars import Grammars, Matcher
from lwt_engine.shared.settings import NO_SNAPSHOTS, Budgets
from lwt_engine.step.logprobs import score
from lwt_engine.step.runner import MAX_SCORED_ROWS, Runner
from lwt_engine.step.scheduler import Scheduler
from lwt_engine.step.sequence import Chunk, Sequence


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
        self.batch_size = 0
        """Of the last step."""
        self.must_flush = False
        """Whether the last step did more than carry replies on."""

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._resumer.waiting_siblings)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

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
        if (window := self.config.max_context) is not None:
            room = window + 1 - request.position - len(request.prompt)
            if room < 1 or request.position < 0:
                raise RequestError(f"This model's context is {window} tokens.")
            request = replace(request, max_tokens=min(request.max_tokens, room))
        self._resumer.add(Sequence.of(request, grammar))

    def abort(self, request_id: int) -> None:
        sequence = self.scheduler.running.get(request_id)
        # Or a prompt that outlasts its client's patience would never be read, however often sent.
        if sequence and sequence.num_computed and not sequence.output:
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
        updates = list(self._admit())
        chunks = self.scheduler.schedule(others_decoding)
        self.batch_size = len(chunks)
        self.must_flush = bool(updates) or not all(chunk.sequence.is_decoding for chunk in chunks)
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
        """Fill the free slots, and pause sequences of owners who hold more than their share."""
        scheduler, paused = self.scheduler, set[Sequence]()
        while (sequence := scheduler.next_waiting()) and sequence not in paused:
            if not scheduler.free_slots:
                if (victim := scheduler.victim_for(sequence.request.owner)) is None:
                    return
                self._resumer.pause(victim)
                scheduler.pause(victim)
                paused.add(victim)
            scheduler.admit(sequence)
            try:
                yield from self._start(sequence)
            except RequestError as error:
                self._remove(sequence.request.id)
                yield refusal(sequence.request.id, error)

    def _start(self, sequence: Sequence) -> Iterator[Update]:
        request, sampling = sequence.request, sequence.request.sampling
        self._resumer.start(sequence)
        if request.origin and not sequence.was_paused:
            yield Update(request.id, cached=sequence.num_computed)
        if not sequence.num_pending:
            self._remove(request.id)
            yield Update(request.id, finish="length", saved=sequence.saved)
            return
        self._sampler.reset(sequence.slot, sampling, sequence.output)
        if len(sequence.output) < sampling.min_tokens:
            self._sampler.allow(sequence.slot, self.runner.ends, False)
        if sequence.grammar:
            sequence.matcher = sequence.matcher or sequence.grammar.after(sequence.output)
            self._sampler.allow_only(sequence.slot, sequence.matcher.allowed(self.runner.ends))

    def _remove(self, request_id: int) -> None:
        self.must_flush = True
        self._resumer.remove(request_id)
        self.scheduler.remove(request_id)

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
                sequence.matcher.advance([update.token])
            except RequestError as error:
                self._remove(request.id)
                return refusal(request.id, error)
            self._sampler.allow_only(sequence.slot, sequence.matcher.allowed(self.runner.ends))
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
