"""Starts sequences from snapshots, and decides where they leave new ones.

A snapshot holds no logits, so one is of use only if a token follows it. That is why a prompt's is
taken before its last token.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from lwt_engine.cache.snapshots import Snapshots
from lwt_engine.errors import MissingOriginError, RequestError
from lwt_engine.messages import SavedSnapshot
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets
from lwt_engine.step.scheduler import Scheduler
from lwt_engine.step.sequence import Sequence

_MISSING = "The state to resume from is not in memory."


class Resumer:
    def __init__(self, states: Tensor, budgets: Budgets, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._states = states.flatten(1).view(torch.uint8)
        self.snapshots = Snapshots(self._states.shape[1], states.device, budgets)
        self._takes_snapshots = any(budgets)
        self._held: dict[int, Tensor] = {}
        """The states that new sequences will start from, so that an eviction cannot strand one."""
        self._siblings: dict[int, list[int]] = {}
        """For each request, those that share its prompt and wait for it to be read."""
        self.waiting_siblings: dict[int, Sequence] = {}

    def add(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.shares_prompt_with is None:
            self._hold_origin(sequence)
            self._scheduler.add(sequence)
            return
        if (reader := self._scheduler.waiting.get(request.shares_prompt_with)) is None:
            raise RequestError("The request whose prompt this one shares is not waiting.")
        # With the whole prompt, which it needs if it is paused and loses its state.
        sequence.request = replace(
            request, prompt=reader.request.prompt, position=reader.request.position
        )
        self._siblings.setdefault(reader.request.id, []).append(request.id)
        self.waiting_siblings[request.id] = sequence

    def remove(self, request_id: int) -> None:
        """Those that wait for its prompt go with it."""
        self._held.pop(request_id, None)
        for gone in request_id, *self._siblings.pop(request_id, ()):
            self.waiting_siblings.pop(gone, None)
        self.snapshots.forget(_pause_referrer(request_id))

    def start(self, sequence: Sequence) -> None:
        """Fill its slot, and set how far it has got and where it will take snapshots."""
        request, state = sequence.request, self._take_own_state(sequence)
        end = len(request.prompt) - 1
        positions = {end} if request.id in self._siblings else set()
        if origin := request.origin:
            tokens = chain.pack(request.prompt[:end])
            skippable = sequence.num_scored - 1 if request.score_prompt else end
            skipped = tokens[: skippable * chain.TOKEN_BYTES]
            found = self.snapshots.longest(origin.name, skipped, origin.referrer)
            if found and found[0] >= sequence.num_computed:
                sequence.num_computed, state = found
            if self._takes_snapshots:
                positions = {self.snapshots.divergence(origin.name, tokens), end}
        sequence.snapshot_positions = sorted(p for p in positions if p > sequence.num_computed)
        if state is not None:
            self._states[sequence.slot].copy_(state)
            if sequence.num_computed == end and not sequence.was_paused:
                self.save(sequence)
        elif origin and not origin.is_seed:
            raise MissingOriginError(_MISSING)
        else:
            self._states[sequence.slot].zero_()
        self._release_siblings(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Its state becomes a snapshot that no other request can find."""
        referrer = _pause_referrer(sequence.request.id)
        name = chain.seed("", import_id=referrer)
        if self.snapshots.save(name, b"", referrer, self._states[sequence.slot]):
            self.snapshots.pin(referrer, [name])

    def advanced(self, sequence: Sequence, finished: bool) -> None:
        if sequence.snapshot_positions and sequence.snapshot_positions[0] == sequence.num_computed:
            del sequence.snapshot_positions[0]
            self.save(sequence)
            self._release_siblings(sequence)
        elif finished and sequence.output:
            self.save(sequence)

    def save(self, sequence: Sequence) -> None:
        if (origin := sequence.request.origin) and self._takes_snapshots:
            tokens = chain.pack(sequence.tokens(0, sequence.num_computed))
            state = self._states[sequence.slot]
            if name := self.snapshots.save(origin.name, tokens, origin.referrer, state):
                sequence.saved.append(SavedSnapshot(sequence.position, name))

    def _hold_origin(self, sequence: Sequence) -> None:
        if (origin := sequence.request.origin) is None or origin.is_seed:
            return
        if origin.state is None:
            state = self.snapshots.get(origin.name)
        elif origin.state.nbytes == self._states.shape[1]:
            state = torch.frombuffer(origin.state, dtype=torch.uint8)
            # Or the request would hold the state for as long as it runs.
            sequence.request = replace(sequence.request, origin=replace(origin, state=None))
        else:
            raise RequestError("The state is not of this model's size.")
        if state is None:
            raise MissingOriginError(_MISSING)
        self._held[sequence.request.id] = state

    def _take_own_state(self, sequence: Sequence) -> Tensor | None:
        """What was held for it, or where it was paused. If that is lost, it starts over."""
        state = self._held.pop(sequence.request.id, None)
        if not sequence.was_paused:
            return state
        referrer = _pause_referrer(sequence.request.id)
        paused = self.snapshots.get(chain.seed("", import_id=referrer))
        self.snapshots.forget(referrer)
        if paused is not None:
            return paused
        sequence.num_computed, sequence.is_recomputing = 0, True
        return state

    def _release_siblings(self, sequence: Sequence) -> None:
        """Before the prompt's last token, those that share it go to the front of the queue."""
        request = sequence.request
        if request.id in self._siblings and sequence.num_computed == len(request.prompt) - 1:
            state = self._states[sequence.slot].clone()
            for sibling_id in reversed(self._siblings.pop(request.id)):
                if sibling := self.waiting_siblings.pop(sibling_id, None):
                    sibling.num_computed, self._held[sibling_id] = sequence.num_computed, state
                    self._scheduler.add(sibling, is_next=True)


def _pause_referrer(request_id: int) -> str:
    return f"paused {request_id}"
