"""The pages that hold attention's keys and values, shared among sequences and snapshots.

What a page holds before a snapshot's length never changes. So a snapshot shares all the pages of
its sequence, and a sequence that starts from it copies only the last one, if that is not full.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lwt_engine.shared.settings import pages_for


@dataclass(eq=False, slots=True)
class Page:
    """Goes back to its pool when the last reference to it does."""

    index: int
    _free: list[int]
    slots: int = 0
    """How many running sequences use it."""

    def __del__(self) -> None:
        self._free.append(self.index)


class PagePool:
    def __init__(self, kv: Tensor, page_table: Tensor) -> None:
        """`kv` is as `Cache.kv`, without the runner's scratch page."""
        self._kv, self._page_table = kv, page_table
        self.num_pages, self.page_size, self.page_bytes = len(kv), kv.shape[-2], kv[0].nbytes
        # The last to be freed is the first to be reused, so that few pages are ever touched.
        self._free = list(reversed(range(self.num_pages)))
        self._of_slot: dict[int, list[Page]] = {}
        self.num_available = self.num_pages
        """Those that no running sequence uses: they are free, or can be made so."""

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def max_tokens(self) -> int:
        """Of one sequence. A page is left for the one that it copies as it starts."""
        return (self.num_pages - 1) * self.page_size

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size)

    def of_slot(self, slot: int) -> list[Page]:
        return self._of_slot.get(slot, [])

    def extend(self, slot: int, shared: Iterable[Page] = (), new: int = 0) -> None:
        """Append to a slot's row of the page table. `new` pages must be free."""
        added = [*shared, *(Page(self._free.pop(), self._free) for _ in range(new))]
        for page in added:
            if not page.slots:
                self.num_available -= 1
            page.slots += 1
        pages = self._of_slot.setdefault(slot, [])
        indices = torch.tensor([page.index for page in added], dtype=torch.int32)
        self._page_table[slot, len(pages) : len(pages) + len(added)] = indices
        pages += added

    def release(self, slot: int) -> None:
        for page in self._of_slot.pop(slot, ()):
            page.slots -= 1
            if not page.slots:
                self.num_available += 1

    def copy(self, source: Page, target: Page) -> None:
        self._kv[target.index].copy_(self._kv[source.index])

    def read(self, pages: Sequence[Page], tokens: int) -> Tensor:
        """Their bytes. Places after the first `tokens` are zeroed: they may be another owner's."""
        data = self._kv[[page.index for page in pages]].cpu()
        filled = tokens - (len(pages) - 1) * self.page_size
        keys, values = data[-1].unbind(1)
        keys.view(keys.mT.shape)[..., filled:] = 0
        values[..., filled:, :] = 0
        return data.flatten().view(torch.uint8)

    def write(self, pages: Sequence[Page], data: memoryview) -> None:
        source = torch.frombuffer(data, dtype=self._kv.dtype).view(-1, *self._kv.shape[1:])
        for page, content in zip(pages, source, strict=True):
            self._kv[page.index].copy_(content)
