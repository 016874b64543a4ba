"""Starts sequences from snapshots, and decides where they leave new ones.

A snapshot holds no logits, so one is of use only if a token follows it. That is why a prompt's is
taken before its last token.
"""

from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from lwt_engine.cache.pages import PagePool
from lwt_engine.cache.snapshots import Saved, Snapshots
from lwt_engine.errors import MissingOriginError, RequestError
from lwt_engine.messages import SavedSnapshot
from lwt_engine.shared import chain
from lwt_engine.step.scheduler import Scheduler
from lwt_engine.step.sequence import Sequence

_MISSING = "The state to resume from is not in memory."
# A chat parts from its own past just after the snapshot that was asked for. Another is no gain.
_MIN_GAIN_TOKENS = 32


class Start(NamedTuple):
    """Where a sequence goes on from."""

    saved: Saved | None
    """None for the empty state."""
    has_lost_state: bool
    """Whether it was paused, and that snapshot has been evicted."""


class Resumer:
    def __init__(
        self, states: Tensor, pages: PagePool | None, snapshots: Snapshots, scheduler: Scheduler
    ) -> None:
        self._states = states.flatten(1).view(torch.uint8)
        self._pages, self._snapshots, self._scheduler = pages, snapshots, scheduler
        self._held: dict[int, Saved] = {}
        """What new sequences will start from, so that an eviction cannot strand one."""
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
        # With the whole prompt, which it needs if it loses its state.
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
        self._snapshots.forget(_pause_referrer(request_id))
        if self._pages and (sequence := self._scheduler.running.get(request_id)):
            self._pages.release(sequence.slot)

    def find_start(self, sequence: Sequence) -> Start:
        """Where it was paused, or the longest prefix of its prompt that has been read."""
        request = sequence.request
        if sequence.was_paused and (paused := self._snapshots.get(_pause_name(request.id))):
            return Start(paused, has_lost_state=False)
        saved = self._held.get(request.id)
        if origin := request.origin:
            skippable = sequence.num_scored if request.score_prompt else len(request.prompt)
            tokens = sequence.packed_prompt(skippable - 1)
            saved = self._snapshots.longest(origin.name, tokens, origin.referrer) or saved
        return Start(saved, has_lost_state=sequence.was_paused)

    def start(self, sequence: Sequence, start: Start) -> None:
        """Fill its slot, and set how far it has got and where it will take snapshots."""
        request, saved = sequence.request, start.saved
        if saved is None and request.origin and not request.origin.is_seed:
            raise MissingOriginError(_MISSING)
        self._held.pop(request.id, None)
        self._snapshots.forget(_pause_referrer(request.id))
        sequence.is_recomputing |= start.has_lost_state
        sequence.num_computed = saved.length - request.position if saved else 0
        if saved:
            self._states[sequence.slot].copy_(saved.state)
        else:
            self._states[sequence.slot].zero_()
        if self._pages:
            self._start_pages(self._pages, sequence, saved)
        positions = self._snapshot_positions(sequence)
        sequence.snapshot_positions = sorted(p for p in positions if p > sequence.num_computed)
        if not sequence.missing_pages:
            self._keep_passed(sequence)
            self._loaded(sequence)

    def fill(self, sequence: Sequence, data: memoryview) -> None:
        """Write the next of the pages that it is missing."""
        assert self._pages
        count, rest = divmod(data.nbytes, self._pages.page_bytes)
        if rest or not 0 < count <= sequence.missing_pages:
            raise RequestError("The pages are not of this model's size.")
        first = self._pages.pages_for(sequence.position) - sequence.missing_pages
        self._pages.write(self._pages.of_slot(sequence.slot)[first : first + count], data)
        sequence.missing_pages -= count
        if not sequence.missing_pages:
            self._loaded(sequence)

    def add_pages(self, sequence: Sequence, count: int) -> None:
        """They must be available. Snapshots give theirs up first, and then waiting sequences."""
        assert self._pages
        if not self._snapshots.free_pages(count):
            for request_id in reversed([id_ for id_, saved in self._held.items() if saved.pages]):
                if self._pages.num_free < count:
                    del self._held[request_id]
        self._pages.extend(sequence.slot, new=count)

    def pause(self, sequence: Sequence) -> None:
        """Its state becomes a snapshot that no other request can find."""
        name, referrer = _pause_name(sequence.request.id), _pause_referrer(sequence.request.id)
        if self._snapshots.save(name, b"", referrer, self._current(sequence)):
            self._snapshots.pin(referrer, [name])
        if self._pages:
            self._pages.release(sequence.slot)

    def advanced(self, sequence: Sequence, finished: bool) -> None:
        if sequence.snapshot_positions and sequence.snapshot_positions[0] == sequence.num_computed:
            del sequence.snapshot_positions[0]
            self.save(sequence)
            self._release_siblings(sequence)
        elif finished and sequence.output:
            self.save(sequence)

    def save(self, sequence: Sequence) -> None:
        if (origin := sequence.request.origin) and self._snapshots.has_budget:
            tokens = chain.pack(sequence.tokens(0, sequence.num_computed))
            saved = self._current(sequence)
            if name := self._snapshots.save(origin.name, tokens, origin.referrer, saved):
                sequence.saved.append(SavedSnapshot(saved.length, name))

    def _current(self, sequence: Sequence, cut_to: int | None = None) -> Saved:
        """Its state is still the slot's own."""
        pool, length = self._pages, cut_to or sequence.position
        pages = pool.of_slot(sequence.slot)[: pool.pages_for(length)] if pool else ()
        return Saved(self._states[sequence.slot], length, tuple(pages))

    def _hold_origin(self, sequence: Sequence) -> None:
        request = sequence.request
        if (origin := request.origin) is None or origin.is_seed:
            if request.position:
                raise RequestError("A request with no state to resume starts at position 0.")
            return
        if origin.state is None:
            saved = self._snapshots.get(origin.name)
        elif origin.state.nbytes == self._states.shape[1]:
            state = torch.from_numpy(np.frombuffer(origin.state, np.uint8))
            saved = Saved(state, request.position)
            # Or the request would hold the state for as long as it runs.
            sequence.request = replace(request, origin=replace(origin, state=None))
        else:
            raise RequestError("The state is not of this model's size.")
        if saved is None:
            raise MissingOriginError(_MISSING)
        if saved.length != request.position:
            raise RequestError(f"The request's position must be its origin's, {saved.length}.")
        self._held[request.id] = saved

    def _start_pages(self, pool: PagePool, sequence: Sequence, saved: Saved | None) -> None:
        shared = saved.full_pages(pool.page_size) if saved else ()
        if saved:
            # A state that came with the request has its pages sent after it.
            sequence.missing_pages = pool.pages_for(saved.length) - len(saved.pages)
        pool.extend(sequence.slot, shared)
        wanted = pool.pages_for(sequence.request.position + sequence.num_tokens)
        self.add_pages(sequence, wanted - len(shared))
        if saved and len(saved.pages) > len(shared):
            pool.copy(saved.pages[-1], pool.of_slot(sequence.slot)[len(shared)])

    def _snapshot_positions(self, sequence: Sequence) -> set[int]:
        request = sequence.request
        end = len(request.prompt) - 1
        if not (request.origin and self._snapshots.has_budget):
            return {end} if request.id in self._siblings else set()
        asked = {min(length - request.position, end) for length in request.snapshot_at}
        if not asked or request.id in self._siblings:
            asked.add(end)
        if self._snapshots.can_be_cut:
            # A referrer resumes by name, and so cannot cut one.
            return asked if request.origin.referrer else {end}
        parting = self._snapshots.divergence(request.origin.name, sequence.packed_prompt(end))
        if request.snapshot_at and parting - sequence.num_computed < _MIN_GAIN_TOKENS:
            return asked
        return asked | {parting}

    def _keep_passed(self, sequence: Sequence) -> None:
        """Those that it asks for and starts after, so that a long tool loop does not evict them."""
        request = sequence.request
        if sequence.was_paused or (origin := request.origin) is None:
            return
        for length in request.snapshot_at:
            if not request.position < length <= sequence.position:
                continue
            tokens = sequence.packed_prompt(length - request.position)
            if self._snapshots.can_be_cut and origin.referrer:
                saved = self._current(sequence, length)
                name = self._snapshots.save(origin.name, tokens, origin.referrer, saved)
            else:
                name = self._snapshots.keep(origin.name, tokens, origin.referrer)
            if name:
                sequence.saved.append(SavedSnapshot(length, name))

    def _loaded(self, sequence: Sequence) -> None:
        """It may already be where its prompt's snapshot belongs."""
        if sequence.num_computed == len(sequence.request.prompt) - 1:
            if sequence.position and not sequence.was_paused:
                self.save(sequence)
            self._release_siblings(sequence)

    def _release_siblings(self, sequence: Sequence) -> None:
        """Before the prompt's last token, those that share it go to the front of the queue."""
        request = sequence.request
        if request.id in self._siblings and sequence.num_computed == len(request.prompt) - 1:
            current = self._current(sequence)
            saved = current._replace(state=current.state.clone())
            for sibling_id in reversed(self._siblings.pop(request.id)):
                if sibling := self.waiting_siblings.pop(sibling_id, None):
                    self._held[sibling_id] = saved
                    self._scheduler.add(sibling, is_next=True)


def _pause_referrer(request_id: int) -> str:
    return f"paused {request_id}"


def _pause_name(request_id: int) -> bytes:
    return chain.seed("", import_id=_pause_referrer(request_id))
