"""Starts sequences from snapshots, and decides where they leave new ones.

A snapshot holds no logits, so one is of use only if a token follows it. That is why a prompt's is
taken before its last token.
"""

import torch
from torch import Tensor

from lwt_engine.cache.snapshots import Snapshots
from lwt_engine.errors import MissingOriginError, RequestError
from lwt_engine.messages import Request, SavedSnapshot
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets
from lwt_engine.step.scheduler import Scheduler, Sequence


class Resumer:
    def __init__(self, states: Tensor, budgets: Budgets, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._state_bytes = states.flatten(1).view(torch.uint8)
        self.snapshots = Snapshots(self._state_bytes.shape[1], states.device, budgets)
        self._takes_snapshots = any(budgets)
        self._origins: dict[int, Tensor] = {}
        """Of waiting requests, held here so that an eviction cannot strand one."""
        self._followers: dict[int, list[Request]] = {}
        self._following: set[int] = set()
        """The followers that have not been aborted."""

    @property
    def following(self) -> int:
        """How many requests wait for another to read their prompt."""
        return len(self._following)

    def add(self, request: Request) -> None:
        if request.shares_prompt_with is None:
            self._hold_origin(request)
            self._scheduler.add(request)
        elif request.shares_prompt_with in self._scheduler.waiting:
            self._followers.setdefault(request.shares_prompt_with, []).append(request)
            self._following.add(request.id)
        else:
            raise RequestError("The request that this one follows is not waiting.")

    def _hold_origin(self, request: Request) -> None:
        if (origin := request.origin) is None or origin.is_seed:
            return
        if origin.state is None:
            state = self.snapshots.get(origin.name)
        elif origin.state.nbytes == self._state_bytes.shape[1]:
            state = torch.frombuffer(origin.state, dtype=torch.uint8)
        else:
            raise RequestError("The state is not of this model's size.")
        if state is None:
            raise MissingOriginError("The state to resume from is not in memory.")
        self._origins[request.id] = state

    def cancel(self, request_id: int) -> None:
        """Its followers go with it."""
        self._origins.pop(request_id, None)
        self._following -= {request_id, *(f.id for f in self._followers.pop(request_id, ()))}
        sequence = self._scheduler.running.get(request_id)
        # Or a prompt that outlasts its client's patience would never be read, however often sent.
        if sequence and sequence.num_computed and not sequence.generated:
            self._save(sequence)

    def start(self, sequence: Sequence) -> None:
        """Fill its slot, and set what it has consumed and where it pauses."""
        request, state = sequence.request, self._origins.pop(sequence.request.id, None)
        end = len(request.prompt) - 1
        snapshot_positions = {end} if request.id in self._followers else set()
        if origin := request.origin:
            tokens = chain.pack(request.prompt[:end])
            skippable = request.unscored - 1 if request.score_prompt else end
            skipped = tokens[: skippable * chain.TOKEN_BYTES]
            if found := self.snapshots.longest(origin.name, skipped, origin.referrer):
                sequence.num_computed, state = found
            if self._takes_snapshots:
                snapshot_positions = {self.snapshots.divergence(origin.name, tokens), end}
        sequence.snapshot_positions = sorted(
            position for position in snapshot_positions if position > sequence.num_computed
        )
        if state is None:
            self._state_bytes[sequence.slot].zero_()
        else:
            self._state_bytes[sequence.slot].copy_(state)
            if sequence.num_computed == end:
                self._save(sequence)
        self._lead(sequence)

    def advanced(self, sequence: Sequence, finished: bool) -> None:
        if sequence.snapshot_positions and sequence.snapshot_positions[0] == sequence.num_computed:
            del sequence.snapshot_positions[0]
            self._save(sequence)
            self._lead(sequence)
        elif finished and sequence.generated:
            self._save(sequence)

    def _lead(self, sequence: Sequence) -> None:
        """Before the prompt's last token, its followers go to the front of the queue."""
        request = sequence.request
        if request.id in self._followers and sequence.num_computed == len(request.prompt) - 1:
            state = self._state_bytes[sequence.slot].clone()
            for follower in reversed(self._followers.pop(request.id)):
                if follower.id in self._following:
                    self._following.remove(follower.id)
                    self._origins[follower.id] = state
                    self._scheduler.add(follower, is_next=True)

    def _save(self, sequence: Sequence) -> None:
        if (origin := sequence.request.origin) and self._takes_snapshots:
            tokens = chain.pack(sequence.tokens[: sequence.num_computed])
            state = self._state_bytes[sequence.slot]
            if name := self.snapshots.save(origin.name, tokens, origin.referrer, state):
                sequence.saved.append(SavedSnapshot(sequence.position, name))
