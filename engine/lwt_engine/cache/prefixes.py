"""A set of byte strings that can be searched by prefix."""

from bisect import bisect_left, bisect_right, insort

from lwt_engine.shared.chain import common_length


class Prefixes:
    def __init__(self) -> None:
        self._sorted: list[bytes] = []

    def add(self, key: bytes) -> None:
        insort(self._sorted, key)

    def remove(self, key: bytes) -> None:
        del self._sorted[bisect_left(self._sorted, key)]

    def longest_prefix(self, key: bytes) -> bytes | None:
        """The longest member that `key` starts with."""
        while place := bisect_right(self._sorted, key):
            if key.startswith(before := self._sorted[place - 1]):
                return before
            # Any prefix of `key` that sorts earlier still is a prefix of `before` too.
            key = key[: _common_length(key, before)]
        return None

    def nearest(self, key: bytes) -> tuple[bytes, int]:
        """The member that has the most leading bytes in common with `key`, and how many."""
        place = bisect_right(self._sorted, key)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        shared = {neighbour: _common_length(key, neighbour) for neighbour in neighbours}
        return max(shared.items(), key=lambda item: item[1], default=(b"", 0))


def _common_length(a: bytes, b: bytes) -> int:
    return common_length(memoryview(a), memoryview(b))
