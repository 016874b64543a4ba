"""A set of byte strings that can be searched by prefix."""

from bisect import bisect_left, bisect_right, insort

import numpy as np


class Prefixes:
    def __init__(self) -> None:
        self._sorted: list[bytes] = []

    def add(self, path: bytes) -> None:
        insort(self._sorted, path)

    def remove(self, path: bytes) -> None:
        del self._sorted[bisect_left(self._sorted, path)]

    def longest_prefix(self, path: bytes) -> bytes | None:
        """The longest member that `path` starts with."""
        while place := bisect_right(self._sorted, path):
            if path.startswith(before := self._sorted[place - 1]):
                return before
            # Any prefix of `path` that sorts earlier still is a prefix of `before` too.
            path = path[: _common_length(path, before)]
        return None

    def longest_shared(self, path: bytes) -> int:
        """The most leading bytes that `path` has in common with any member."""
        place = bisect_right(self._sorted, path)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        return max((_common_length(path, neighbour) for neighbour in neighbours), default=0)


def _common_length(a: bytes, b: bytes) -> int:
    length = min(len(a), len(b))
    differs = np.frombuffer(a, np.uint8, length) != np.frombuffer(b, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length
