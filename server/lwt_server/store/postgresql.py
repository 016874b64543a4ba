"""A store in PostgreSQL, which servers on any machine may share."""

import contextlib
import re
from collections.abc import Iterator

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, create_engine
from sqlalchemy.exc import DBAPIError

from lwt_server.errors import StartError
from lwt_server.store.dialect import READERS, Dialect, Mode

# The URL overrides these.
_DEFAULTS = {
    "application_name": "lwt-server",
    # Or text comes back as bytes from a database made with no locale.
    "client_encoding": "utf8",
    # These free a thread whose server has vanished.
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
_LOCK = int.from_bytes(b"lwt")
# The timeout keeps a writer that has frozen from holding the lock.
_WRITE = "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), "
_OPENINGS: dict[Mode, str] = {
    "read": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
    "write": f"{_WRITE} pg_advisory_xact_lock_shared({_LOCK})",
    "alone": f"{_WRITE} pg_advisory_xact_lock({_LOCK})",
}


class PostgreSQL(Dialect):
    writers = 4
    patience = 10

    def __init__(self, url: str) -> None:
        try:
            settings = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:
            # Its message may quote the password.
            raise StartError(
                "--store is not a valid URL. In a password, write @ / % as %40 %2F %25."
            ) from None
        # Part of the password would be taken for the host, and named in an error.
        if re.match(r"\w+://[^/@]*[/@][^?]*@", url):
            raise StartError("--store has an @ out of place. In a password, write @ / as %40 %2F.")
        self.engine = create_engine(
            "postgresql+psycopg://",
            connect_args=settings,
            hide_parameters=True,
            isolation_level="READ COMMITTED",
            pool_size=READERS + self.writers,
            pool_pre_ping=True,
        )

    def __str__(self) -> str:
        return "in PostgreSQL"

    @contextlib.contextmanager
    def transaction(self, mode: Mode) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql(_OPENINGS[mode])
            yield connection

    def is_collision(self, error: DBAPIError) -> bool:
        return isinstance(error.orig, errors.UniqueViolation | errors.DeadlockDetected)

    def cause(self, error: DBAPIError) -> str:
        """Later lines quote rows."""
        return str(error.orig).partition("\n")[0]

    def public_cause(self, error: DBAPIError) -> str:
        """The cause names hosts and users."""
        return "the server's log has the cause"
