"""What differs between the databases that a store can be in. The queries are the same."""

import contextlib
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Literal

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

Mode = Literal["read", "write", "alone"]

READERS = 4


class DiskFullError(Exception):
    """A write would take room that is reserved for deleting."""


class LockTimeoutError(Exception):
    """Another process has not let go of the store."""


class Dialect(ABC):
    engine: Engine
    """It hides parameters, which are users' text and must not reach a log."""
    writers = 1
    patience: float | None = None
    """Seconds that a transaction may take."""

    @abstractmethod
    def transaction(self, mode: Mode) -> AbstractContextManager[Connection]: ...

    def preparing(self, is_new: bool) -> AbstractContextManager[object]:
        """Around the transaction that makes or migrates the tables."""
        return contextlib.nullcontext()

    @property
    def free_bytes(self) -> int:
        return sys.maxsize

    @property
    def is_full(self) -> bool:
        """Whether writes are refused for lack of room."""
        return False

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
