"""Where snapshots' states are kept: on the GPU and in memory, each under a byte budget."""

import traceback
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Semaphore

import torch
from torch import Tensor

from lwt_engine.cache.pages import Page
from lwt_engine.ops.arena import Arena
from lwt_engine.ops.interface import CPU
from lwt_engine.shared.settings import MAX_SLOTS, Budgets


@dataclass(eq=False, slots=True)
class Snapshot:
    name: bytes
    token_key: bytes
    """The name that its request began from, then the tokens read since."""
    state: Tensor
    length: int
    pages: tuple[Page, ...]
    cost: int
    """Without its pages, which stay in their pool."""
    referrers: set[str] = field(default_factory=set)
    pinned_by: set[str] = field(default_factory=set)
    """The referrers whose next turn starts from it."""


class _Queue:
    """Snapshots by last use, and their cost."""

    def __init__(self) -> None:
        self.members, self.cost = OrderedDict[Snapshot, None](), 0


class _Tier:
    """Pinned snapshots queue apart from the rest, so neither kind can push out all of the other."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.budget, self._arena = budget, Arena(device)
        self._pinned, self._unpinned = _Queue(), _Queue()

    @property
    def used(self) -> int:
        return self._pinned.cost + self._unpinned.cost

    def allocate(self, size: int) -> Tensor:
        return self._arena.empty(size, dtype=torch.uint8)

    def enter(self, snapshot: Snapshot) -> None:
        queue = self._pinned if snapshot.pinned_by else self._unpinned
        queue.members[snapshot] = None
        queue.cost += snapshot.cost

    def leave(self, snapshot: Snapshot) -> bool:
        """Whether it was here."""
        for queue in self._pinned, self._unpinned:
            if snapshot in queue.members:
                del queue.members[snapshot]
                queue.cost -= snapshot.cost
                return True
        return False

    def evict(self) -> Snapshot:
        larger = self._pinned if self._pinned.cost > self._unpinned.cost else self._unpinned
        self.leave(oldest := next(iter(larger.members)))
        return oldest


class Tiers:
    def __init__(
        self,
        state_bytes: int,
        device: torch.device,
        budgets: Budgets,
        on_evicted: Callable[[Snapshot], None],
    ) -> None:
        self._state_bytes, self._on_evicted = state_bytes, on_evicted
        # Half of the GPU's budget is for those on their way out: a whole batch can end at once.
        on_gpu = budgets.gpu // state_bytes if state_bytes else 0
        self._gpu = _Tier(budgets.gpu - on_gpu // 2 * state_bytes, device)
        self._memory = _Tier(budgets.memory, CPU)
        self._mover, self._may_move = ThreadPoolExecutor(1), Semaphore(max(1, on_gpu // 2))
        self._side_stream = torch.Stream(device) if device != CPU else None
        # Taken now, so that a GPU without the room fails at the start. Tiny states would be
        # too many to take.
        _ = [self._gpu.allocate(state_bytes) for _ in range(min(on_gpu, 2 * MAX_SLOTS))]

    @property
    def used(self) -> Budgets:
        return Budgets(self._memory.used, self._gpu.used)

    def add(self, snapshot: Snapshot) -> bool:
        """Give it a copy of its state, unless there is no room."""
        tier = self._gpu if snapshot.cost <= self._gpu.budget else self._memory
        if snapshot.cost > tier.budget:
            return False
        self._make_room(tier, snapshot.cost)
        snapshot.state = tier.allocate(self._state_bytes).copy_(snapshot.state)
        tier.enter(snapshot)
        return True

    def touch(self, snapshot: Snapshot) -> None:
        """Also after its pins have changed."""
        self._leave(snapshot).enter(snapshot)

    def remove(self, snapshot: Snapshot) -> None:
        self._leave(snapshot)

    def _leave(self, snapshot: Snapshot) -> _Tier:
        return next(tier for tier in (self._gpu, self._memory) if tier.leave(snapshot))

    def _make_room(self, tier: _Tier, cost: int) -> None:
        while tier.used + cost > tier.budget:
            oldest = tier.evict()
            if not (tier is self._gpu and self._move_to_memory(oldest)):
                self._on_evicted(oldest)

    def _move_to_memory(self, snapshot: Snapshot) -> bool:
        """It stays usable where it is until the copy has been made."""
        if snapshot.cost > self._memory.budget or not self._may_move.acquire(blocking=False):
            return False
        self._make_room(self._memory, snapshot.cost)
        self._memory.enter(snapshot)
        if self._side_stream:
            self._side_stream.wait_stream(torch.accelerator.current_stream())
        self._mover.submit(self._copy_to_memory, snapshot)
        return True

    def _copy_to_memory(self, snapshot: Snapshot) -> None:
        try:
            # On a stream of its own, or the steps would queue behind it.
            if self._side_stream:
                torch.accelerator.set_stream(self._side_stream)
            snapshot.state = self._memory.allocate(self._state_bytes).copy_(snapshot.state)
            self._may_move.release()
        except Exception:
            # The permit is not given back, since the snapshot still holds the GPU's memory.
            traceback.print_exc()
