"""A real PostgreSQL on loopback, in a temporary folder."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

PASSWORD = "s3cret-word"
# It refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def require_isolation() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Ray may reach the network from here. Run this under benchmarks/isolated.")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Postgres:
    def __init__(self, folder: Path) -> None:
        self._folder, self.port, self._numbers = folder, free_port(), itertools.count()
        (folder / "password").write_text(PASSWORD)
        self._run("initdb", "--no-sync", "-Ulwt", "-Ascram-sha-256", "--pwfile=password", "-EUTF8")

    def start(self) -> None:
        settings = f"-p {self.port} -h 127.0.0.1 -k {self._folder}"
        self._run("pg_ctl", "start", "--options", settings, "--log", "log")

    def crash(self) -> None:
        self._run("pg_ctl", "stop", "--mode", "immediate")

    @property
    def pid(self) -> int:
        return int((self._folder / "data" / "postmaster.pid").read_text().split()[0])

    def new_database(self) -> str:
        """Its URL. It sorts text as people do, like most servers and unlike SQLite."""
        name, server = (
            f"lwt{next(self._numbers)}",
            f"postgresql://lwt:{PASSWORD}@127.0.0.1:{self.port}",
        )
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            locale = "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'"
            connection.execute(f"CREATE DATABASE {name} {locale}".encode())
        return f"{server}/{name}"

    def _run(self, program: str, *arguments: str) -> None:
        debians = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
        if not (
            path := shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *debians]))
        ):
            raise SystemExit(f"{program} is missing. Install PostgreSQL 15 or later.")
        command = [path, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=_USER, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running_postgres() -> Iterator[Postgres]:
    with tempfile.TemporaryDirectory() as folder:
        if _USER:
            shutil.chown(folder, _USER)
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.crash()
