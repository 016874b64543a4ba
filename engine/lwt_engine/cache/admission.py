"""Gives waiting sequences a slot and pages, and pauses running ones when either runs short."""

from collections import Counter
from collections.abc import Iterator

from lwt_engine.cache.pages import PagePool
from lwt_engine.cache.resume import Resumer, Start
from lwt_engine.step.scheduler import Scheduler
from lwt_engine.step.sequence import Sequence


class Admission:
    def __init__(self, scheduler: Scheduler, resumer: Resumer, pages: PagePool | None) -> None:
        self._scheduler, self._resumer, self._pages = scheduler, resumer, pages

    def admit(self) -> Iterator[tuple[Sequence, Start]]:
        """Each has a slot, and room for its whole prompt. The caller starts it before the next."""
        scheduler, must_wait = self._scheduler, set[str]()
        while sequence := scheduler.next_waiting(except_of=must_wait):
            owner, victim = sequence.request.owner, None
            if not scheduler.free_slots and not (victim := scheduler.victim_for(owner)):
                return
            start = self._resumer.find_start(sequence)
            if victim:
                self._pause(victim)
                must_wait.add(victim.request.owner)
            if self._pages and not self._make_room(self._pages, sequence, start):
                must_wait |= {owner, *self._kept_behind(self._pages, sequence)}
                continue
            sequence.overtaken_by.clear()
            scheduler.admit(sequence)
            yield sequence, start

    def grow(self, steps: int, max_context: int) -> None:
        """Give each reply pages for that many steps. Most state no useful limit to reserve for."""
        if (pages := self._pages) is None:
            return
        for sequence in list(self._scheduler.running.values()):
            if not (sequence.is_running and sequence.is_decoding):
                continue
            wanted = pages.pages_for(min(sequence.position + steps, max_context))
            missing = wanted - len(pages.of_slot(sequence.slot))
            while sequence.is_running and missing > pages.num_available:
                self._pause(self._victim(pages, self._scheduler.pausable()))
            if sequence.is_running and missing > 0:
                self._resumer.add_pages(sequence, missing)

    def _make_room(self, pages: PagePool, sequence: Sequence, start: Start) -> bool:
        """Whether its pages can be had, if need be from owners who would still hold more."""
        scheduler, owner = self._scheduler, sequence.request.owner
        wanted = pages.pages_for(sequence.context_length)
        shared = start.saved.full_pages(pages.page_size) if start.saved else ()
        while True:
            in_use = sum(page.slots > 0 for page in shared)
            # One to copy from, and one for each running reply to grow into.
            if wanted - in_use + 1 + len(scheduler.running) <= pages.num_available:
                return True
            held = self._pages_held(pages)
            # An owner's only sequence stays, or two long ones could evict each other for ever.
            rivals = [
                other
                for other in scheduler.pausable()
                if held[other.request.owner] > held[owner] + wanted
                and scheduler.slots_held[other.request.owner] > 1
            ]
            if not rivals:
                return False
            self._pause(self._victim(pages, rivals))

    def _kept_behind(self, pages: PagePool, blocked: Sequence) -> set[str]:
        """The owners who may not overtake a sequence that waits for pages, so that it starts."""
        held, owner = self._pages_held(pages), blocked.request.owner
        if held[owner]:
            return {other for other in held if held[other] > held[owner]}
        # Also those who are between two requests just now.
        blocked.overtaken_by.update(held)
        return blocked.overtaken_by

    def _victim(self, pages: PagePool, candidates: list[Sequence]) -> Sequence:
        """The shortest of the owner with the most pages, but an owner's only one last of all."""
        held, slots = self._pages_held(pages), self._scheduler.slots_held
        spare = [sequence for sequence in candidates if slots[sequence.request.owner] > 1]
        if not spare:
            return min(candidates, key=lambda sequence: sequence.context_length)
        return min(spare, key=lambda s: (-held[s.request.owner], s.context_length))

    def _pages_held(self, pages: PagePool) -> Counter[str]:
        held = Counter[str]()
        for sequence in self._scheduler.running.values():
            held[sequence.request.owner] += len(pages.of_slot(sequence.slot))
        return held

    def _pause(self, sequence: Sequence) -> None:
        self._resumer.pause(sequence)
        self._scheduler.pause(sequence)
