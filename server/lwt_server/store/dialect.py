"""What differs between the databases that a store can be in. The queries are the same."""

import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Literal

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

Mode = Literal["read", "write", "alone"]

READERS = 4


class Dialect(ABC):
    engine: Engine
    """It hides parameters, which are users' text and must not reach a log."""
    writers = 1
    patience: float | None = None
    """Seconds that a transaction may take."""

    @abstractmethod
    def transaction(self, mode: Mode) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def prepare(self, is_new: bool) -> None:
        """Before the tables are made."""

    @property
    def free_bytes(self) -> int:
        return sys.maxsize

    def scrub(self) -> bool:
        """Remove the last copies of what was deleted. False if that must be tried again."""
        return True

    def is_collision(self, error: DBAPIError) -> bool:
        """Whether another writer got in the way, so that a new try would see its work."""
        return False

    def cause(self, error: DBAPIError) -> str:
        return str(error.orig)

    def public_cause(self, error: DBAPIError) -> str:
        return self.cause(error)
