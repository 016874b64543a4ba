"""One model's saved states, on the GPU and in memory, each under a byte budget.

A snapshot never changes. Whoever holds its tensor may go on reading it after it is evicted.
"""

import traceback
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Semaphore

import torch
from torch import Tensor

from lwt_engine.cache.prefixes import Prefixes
from lwt_engine.ops.arena import Arena
from lwt_engine.ops.interface import CPU
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets

_BOOKKEEPING_BYTES = 2048


@dataclass(eq=False, slots=True)
class _Snapshot:
    name: bytes
    token_key: bytes
    """The name that its request began from, then the tokens read since."""
    state: Tensor
    cost: int
    referrers: set[str] = field(default_factory=set)
    pinned_by: set[str] = field(default_factory=set)
    """The referrers whose next turn starts from it."""


class _Queue:
    """Snapshots by last use, and their cost."""

    def __init__(self) -> None:
        self.members, self.cost = OrderedDict[_Snapshot, None](), 0


class _Tier:
    """Pinned snapshots queue apart from the rest, so neither kind can push out all of the other."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.budget, self.arena = budget, Arena(device)
        self._pinned, self._unpinned = _Queue(), _Queue()

    @property
    def used(self) -> int:
        return self._pinned.cost + self._unpinned.cost

    def enter(self, snapshot: _Snapshot) -> None:
        queue = self._pinned if snapshot.pinned_by else self._unpinned
        queue.members[snapshot] = None
        queue.cost += snapshot.cost

    def leave(self, snapshot: _Snapshot) -> bool:
        """Whether it was here."""
        for queue in self._pinned, self._unpinned:
            if snapshot in queue.members:
                del queue.members[snapshot]
                queue.cost -= snapshot.cost
                return True
        return False

    def evict(self) -> _Snapshot:
        larger = self._pinned if self._pinned.cost > self._unpinned.cost else self._unpinned
        self.leave(oldest := next(iter(larger.members)))
        return oldest


class Snapshots:
    """Only `get` may be called from another thread than the step loop's."""

    def __init__(self, state_bytes: int, device: torch.device, budgets: Budgets) -> None:
        self._state_bytes = state_bytes
        # Half of the GPU's budget is for those on their way out: a whole batch can end at once.
        on_gpu = budgets.gpu // state_bytes
        self._gpu = _Tier(budgets.gpu - on_gpu // 2 * state_bytes, device)
        self._memory = _Tier(budgets.memory, CPU)
        self._mover, self._may_move = ThreadPoolExecutor(1), Semaphore(max(1, on_gpu // 2))
        self._side_stream = torch.Stream(device) if device != CPU else None
        self._by_name: dict[bytes, _Snapshot] = {}
        self._by_referrer: dict[str, set[_Snapshot]] = {}
        self._token_keys = Prefixes()
        # Taken now, so that a GPU without the room fails at the start.
        _ = [self._allocate(self._gpu) for _ in range(on_gpu)]

    @property
    def used(self) -> Budgets:
        return Budgets(self._memory.used, self._gpu.used)

    def get(self, name: bytes) -> Tensor | None:
        snapshot = self._by_name.get(name)
        return None if snapshot is None else snapshot.state

    def longest(self, origin: bytes, tokens: bytes, referrer: str) -> tuple[int, Tensor] | None:
        """The snapshot that has read the most of `tokens` after `origin`, and how many."""
        token_key = self._token_keys.longest_prefix(origin + tokens) or origin
        read = token_key[chain.NAME_BYTES :]
        if (snapshot := self._by_name.get(chain.extend(origin, read))) is None:
            return None
        self._use(snapshot, referrer)
        return len(read) // chain.TOKEN_BYTES, snapshot.state

    def divergence(self, origin: bytes, tokens: bytes) -> int:
        """How many of `tokens` some snapshot has also read after `origin`, on its way."""
        shared = self._token_keys.longest_shared(origin + tokens)
        return max(0, shared - chain.NAME_BYTES) // chain.TOKEN_BYTES

    def save(self, origin: bytes, tokens: bytes, referrer: str, state: Tensor) -> bytes | None:
        """Returns its name, unless there is no room for it."""
        name, token_key = chain.extend(origin, tokens), origin + tokens
        if (snapshot := self._by_name.get(name)) is None:
            cost = self._state_bytes + len(token_key) + _BOOKKEEPING_BYTES
            tier = self._gpu if cost <= self._gpu.budget else self._memory
            if not self._make_room(tier, cost):
                return None
            snapshot = _Snapshot(name, token_key, self._allocate(tier).copy_(state), cost)
            self._by_name[name] = snapshot
            self._token_keys.add(token_key)
            tier.enter(snapshot)
        self._use(snapshot, referrer)
        return name

    def pin(self, referrer: str, names: list[bytes]) -> None:
        """These, and no others, are where the referrer's next turn starts."""
        for snapshot in [s for s in self._by_referrer.get(referrer, ()) if referrer in s.pinned_by]:
            snapshot.pinned_by.remove(referrer)
            self._use(snapshot, referrer)
        for snapshot in filter(None, map(self._by_name.get, reversed(names))):
            snapshot.pinned_by.add(referrer)
            self._use(snapshot, referrer)

    def forget(self, referrer: str) -> None:
        self.pin(referrer, [])
        for snapshot in self._by_referrer.pop(referrer, ()):
            snapshot.referrers.remove(referrer)
            if not snapshot.referrers:
                self._leave(snapshot)
                self._drop(snapshot)

    def _use(self, snapshot: _Snapshot, referrer: str) -> None:
        snapshot.referrers.add(referrer)
        self._by_referrer.setdefault(referrer, set()).add(snapshot)
        self._leave(snapshot).enter(snapshot)

    def _leave(self, snapshot: _Snapshot) -> _Tier:
        return next(tier for tier in (self._gpu, self._memory) if tier.leave(snapshot))

    def _make_room(self, tier: _Tier, cost: int) -> bool:
        if cost > tier.budget:
            return False
        while tier.used + cost > tier.budget:
            oldest = tier.evict()
            if not (tier is self._gpu and self._move_to_memory(oldest)):
                self._drop(oldest)
        return True

    def _move_to_memory(self, snapshot: _Snapshot) -> bool:
        """It stays usable where it is until the copy has been made."""
        if snapshot.cost > self._memory.budget or not self._may_move.acquire(blocking=False):
            return False
        self._make_room(self._memory, snapshot.cost)
        self._memory.enter(snapshot)
        if self._side_stream:
            self._side_stream.wait_stream(torch.accelerator.current_stream())
        self._mover.submit(self._copy_to_memory, snapshot)
        return True

    def _copy_to_memory(self, snapshot: _Snapshot) -> None:
        try:
            # On a stream of its own, or the steps would queue behind it.
            if self._side_stream:
                torch.accelerator.set_stream(self._side_stream)
            snapshot.state = self._allocate(self._memory).copy_(snapshot.state)
            self._may_move.release()
        except Exception:
            # The permit is not given back, since the snapshot still holds the GPU's memory.
            traceback.print_exc()

    def _drop(self, snapshot: _Snapshot) -> None:
        del self._by_name[snapshot.name]
        self._token_keys.remove(snapshot.token_key)
        for referrer in snapshot.referrers:
            self._by_referrer[referrer].remove(snapshot)
            if not self._by_referrer[referrer]:
                del self._by_referrer[referrer]

    def _allocate(self, tier: _Tier) -> Tensor:
        return tier.arena.empty(self._state_bytes, dtype=torch.uint8)
