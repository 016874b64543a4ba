"""Bounds the engine's queue. An owner may fill it, and another still gets an equal share."""

from collections import Counter
from typing import NamedTuple

from lwt_server import limits


class Place(NamedTuple):
    """What one sequence takes of the queue."""

    owner: str
    tokens: int


class QueueRoom:
    def __init__(self) -> None:
        self._sequences, self._tokens = Counter[str](), Counter[str]()

    def sequences_of(self, owner: str) -> int:
        return self._sequences[owner]

    def check(self, places: list[Place]) -> None:
        """Refuse one owner's new places if they exceed both what is free and that owner's share."""
        owner = places[0].owner
        owners = len(self._sequences.keys() | {owner})

        def load(held: Counter[str], more: int) -> int:
            return min(held.total() + more, (held[owner] + more) * owners)

        tokens = sum(place.tokens for place in places)
        limits.check_queue(load(self._sequences, len(places)), load(self._tokens, tokens))

    def enter(self, place: Place) -> None:
        self._sequences[place.owner] += 1
        self._tokens[place.owner] += place.tokens

    def leave(self, place: Place) -> None:
        self._sequences[place.owner] -= 1
        self._tokens[place.owner] -= place.tokens
        if not self._sequences[place.owner]:
            del self._sequences[place.owner], self._tokens[place.owner]
