"""One model's saved states, found by name or by the tokens that they have read.

A snapshot never changes. Whoever holds its `Saved` may go on reading it after it is evicted.
"""

import threading
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

from lwt_engine.cache.pages import Page, PagePool
from lwt_engine.cache.prefixes import Prefixes
from lwt_engine.cache.tiers import Snapshot, Tiers
from lwt_engine.shared import chain
from lwt_engine.shared.settings import Budgets

_BOOKKEEPING_BYTES = 2048
_POINTER_BYTES = 8
MAX_REFERRERS = 16


class Saved(NamedTuple):
    """All that a sequence had computed after `length` tokens."""

    state: Tensor
    """As bytes."""
    length: int
    pages: tuple[Page, ...] = ()

    def full_pages(self, page_size: int) -> tuple[Page, ...]:
        return self.pages[: self.length // page_size]


class Snapshots:
    """Only `read_state` and `read_pages` may be called from another thread than the step loop's."""

    def __init__(
        self, state_bytes: int, device: torch.device, budgets: Budgets, pages: PagePool | None
    ) -> None:
        self._state_bytes, self._pages = state_bytes, pages
        self.has_budget = any(budgets)
        self.can_be_cut = state_bytes == 0
        """With only pages, a snapshot serves every prefix of its tokens."""
        self._tiers = Tiers(state_bytes, device, budgets, on_evicted=self._drop)
        self._by_name = OrderedDict[bytes, Snapshot]()
        """In order of last use."""
        self._by_referrer: dict[str, set[Snapshot]] = {}
        self._token_keys = Prefixes()
        self._reading_pages = threading.Lock()

    @property
    def used(self) -> Budgets:
        return self._tiers.used

    def get(self, name: bytes) -> Saved | None:
        snapshot = self._by_name.get(name)
        return Saved(snapshot.state, snapshot.length, snapshot.pages) if snapshot else None

    def read_state(self, name: bytes) -> Tensor | None:
        snapshot = self._by_name.get(name)
        return snapshot.state.cpu() if snapshot else None

    def read_pages(self, name: bytes, first: int, count: int) -> Tensor | None:
        with self._reading_pages:
            snapshot = self._by_name.get(name)
            if not (self._pages and snapshot and snapshot.pages[first : first + count]):
                return None
            tokens = snapshot.length - first * self._pages.page_size
            return self._pages.read(snapshot.pages[first : first + count], tokens)

    def longest(self, origin: bytes, tokens: bytes, referrer: str) -> Saved | None:
        """The snapshot that has read the most of `tokens` after `origin`."""
        token_key = self._token_keys.longest_prefix(origin + tokens) or origin
        if self.can_be_cut and (cut := self._cut(origin, tokens, longer_than=token_key)):
            return cut
        name = chain.extend(origin, token_key[chain.NAME_BYTES :])
        if snapshot := self._by_name.get(name):
            self._use(snapshot, referrer)
        return self.get(name)

    def keep(self, origin: bytes, tokens: bytes, referrer: str) -> bytes | None:
        """Count the one that has read just these tokens as used. Returns its name, if it exists."""
        if (snapshot := self._by_name.get(chain.extend(origin, tokens))) is None:
            return None
        self._use(snapshot, referrer)
        return snapshot.name

    def divergence(self, origin: bytes, tokens: bytes) -> int:
        """How many of `tokens` some snapshot has also read after `origin`, on its way."""
        _, shared = self._token_keys.nearest(origin + tokens)
        return max(0, shared - chain.NAME_BYTES) // chain.TOKEN_BYTES

    def save(self, origin: bytes, tokens: bytes, referrer: str, saved: Saved) -> bytes | None:
        """Returns its name, unless there is no room for it. Its state is copied."""
        name, token_key = chain.extend(origin, tokens), origin + tokens
        if (snapshot := self._by_name.get(name)) is None:
            index_bytes = len(token_key) + _POINTER_BYTES * len(saved.pages) + _BOOKKEEPING_BYTES
            snapshot = Snapshot(name, token_key, *saved, cost=self._state_bytes + index_bytes)
            if not self._tiers.add(snapshot):
                return None
            self._by_name[name] = snapshot
            self._token_keys.add(token_key)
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
                self._tiers.remove(snapshot)
                self._drop(snapshot)

    def free_pages(self, count: int) -> bool:
        """Evict the least recently used until that many pages are free, if they can be."""
        assert self._pages
        while self._pages.num_free < count:
            # If a running sequence uses its last page it uses them all, and none would be freed.
            idle = (s for s in self._by_name.values() if s.pages and not s.pages[-1].slots)
            if (oldest := next(idle, None)) is None:
                return False
            self._tiers.remove(oldest)
            self._drop(oldest)
        return True

    def _cut(self, origin: bytes, tokens: bytes, longer_than: bytes) -> Saved | None:
        """The start of the snapshot that agrees with `tokens` for longest."""
        assert self._pages
        token_key, shared_bytes = self._token_keys.nearest(origin + tokens)
        if shared_bytes < len(longer_than) + chain.TOKEN_BYTES:
            return None
        snapshot = self._by_name[chain.extend(origin, token_key[chain.NAME_BYTES :])]
        self._touch(snapshot)
        surplus = len(token_key) // chain.TOKEN_BYTES - shared_bytes // chain.TOKEN_BYTES
        length = snapshot.length - surplus
        return Saved(snapshot.state, length, snapshot.pages[: self._pages.pages_for(length)])

    def _use(self, snapshot: Snapshot, referrer: str) -> None:
        # A popular prefix would list every response for good. It becomes nobody's instead.
        if len(snapshot.referrers) >= MAX_REFERRERS and referrer not in snapshot.pinned_by:
            referrer = ""
        snapshot.referrers.add(referrer)
        self._by_referrer.setdefault(referrer, set()).add(snapshot)
        self._touch(snapshot)

    def _touch(self, snapshot: Snapshot) -> None:
        self._by_name.move_to_end(snapshot.name)
        self._tiers.touch(snapshot)

    def _drop(self, snapshot: Snapshot) -> None:
        del self._by_name[snapshot.name]
        self._token_keys.remove(snapshot.token_key)
        for referrer in snapshot.referrers:
            self._by_referrer[referrer].remove(snapshot)
            if not self._by_referrer[referrer]:
                del self._by_referrer[referrer]
        # So that they are free on return, whichever thread still holds the snapshot.
        with self._reading_pages:
            snapshot.pages = ()
