"""A real `lwt serve` on a free loopback port."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

LWT = str(Path(sys.executable).with_name("lwt"))
_OURS = "LWT_", "RAY_"
_ROUTINE = re.compile(r"req_\w{32} |Using the CPU|^(Loading|Serving|  Playground:|  Try:)")


@dataclass(frozen=True)
class RunningServer:
    url: str
    process: subprocess.Popen[bytes]
    _log_file: Path

    @property
    def log(self) -> str:
        return self._log_file.read_text()


@contextmanager
def running_server(*arguments: str | Path, **environment: str) -> Iterator[RunningServer]:
    """Its data folder is a temporary one, unless told otherwise."""
    command = [LWT, "serve", "--port", "0", *arguments]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        variables = inherited | {"LWT_DATA_DIR": scratch} | environment
        with subprocess.Popen(command, stderr=log, env=variables) as process:
            try:
                yield RunningServer(
                    _await_address(process, Path(log.name)), process, Path(log.name)
                )
            finally:
                process.send_signal(signal.SIGINT)
                process.wait()
                lines = Path(log.name).read_text().splitlines(keepends=True)
                sys.stderr.writelines(line for line in lines if not _ROUTINE.search(line))


def replica_processes(server: RunningServer) -> list[psutil.Process]:
    """Those that run an engine."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [
        process.parent() for process in family if "lwt_engine.process.worker" in process.cmdline()
    ]


def _await_address(process: subprocess.Popen[bytes], log: Path) -> str:
    while not (found := re.search(r"^Serving .* at (http://\S+)$", log.read_text(), re.MULTILINE)):
        if process.poll() is not None:
            raise RuntimeError(f"The server did not start:\n{log.read_text()}")
        time.sleep(0.02)
    return found[1]
